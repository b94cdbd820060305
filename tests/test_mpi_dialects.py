"""perseusrun --mpi with the mpirun on PATH, and with Intel's."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from support import launchers
from support.launchers import run_perseusrun
from support.processes import Processes

WHERE = ["sh", "-c", "echo at $HOROVOD_RANK $(hostname) $(nproc)"]
# What Intel MPI 2021.19 says of itself. It then shows what it was given, and fails.
RECORDER = """#!/bin/sh
[ "$1" = --version ] && exec echo "Intel(R) MPI Library for Linux* OS, Version 2021.19"
echo "by $I_MPI_HYDRA_BOOTSTRAP, given $* pin=$I_MPI_PIN"
[ "$3" = -machinefile ] && cat "$4"
exit 3
"""


def places(job):
    found = re.findall(r":at (\d+) (\w+) (\d+)", job.succeed())
    return [host for _, host, _ in sorted(found)], {int(cores) for *_, cores in found}


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("", r"-np 3 -machinefile \S+ /.* pin=0\n127.0.0.1:2\n127.0.0.2:1\n"),
        ("-ppn 2", r"-np 3 -hosts 127.0.0.1,127.0.0.2 -ppn 2 /"),
        ("-hosts localhost -genv I_MPI_PIN_DOMAIN=core", r"-np 3 -hosts localhost -genv .* pin=\n"),
    ],
)
def test_what_intels_mpirun_is_told(tmp_path, words, expected):
    (tmp_path / "mpirun").write_text(RECORDER)
    (tmp_path / "mpirun").chmod(0o755)
    flags = "--mpi", "-np", 3, "-H", "127.0.0.1:2,127.0.0.2:5", "--mpi-args", words
    job = run_perseusrun(*flags, "true", PATH=f"{tmp_path}:{os.environ['PATH']}").finish()
    assert job.codes == [3] and re.search(expected, job.output), job.output
    assert "by ssh" in job.output
    assert ("no effect, since --mpi-args names hosts" in job.output) == ("-hosts" in words)


@pytest.fixture(scope="module")
def intel(tmp_path_factory):
    """The variables that put it first. Intel's own wheel takes a few seconds to install."""
    folder = tmp_path_factory.mktemp("intel")
    install = ["install", "--quiet", "--ignore-installed", "--prefix", folder, "impi-rt==2021.19.3"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, timeout=300)
    return {
        "PATH": f"{folder}/bin:{os.environ['PATH']}",
        "MPI4PY_LIBMPI": f"{folder}/lib/libmpi.so.12",
    }


@pytest.fixture(params=["on PATH", pytest.param("Intel's", marks=pytest.mark.slow)])
def variables(request):
    launchers.require_mpirun()
    return request.getfixturevalue("intel") if request.param == "Intel's" else {}


def test_uneven_slots_and_no_binding(cluster, variables):
    flags = "--mpi", "-np", 4, "-H", "beta,gamma:2,delta:4"
    job = cluster.perseusrun(*flags, *WHERE, **variables)
    assert places(job)[0] == ["beta", "gamma", "gamma", "delta"]
    job = run_perseusrun("--mpi", "-np", 2, "env", "-u", "OMP_NUM_THREADS", *WHERE, **variables)
    assert places(job)[1] == {len(os.sched_getaffinity(0))}


@pytest.mark.parametrize("ours", [[], ["-H", "beta:3,gamma:3"]], ids=["alone", "beside -H"])
def test_hosts_in_the_arguments_for_mpirun(cluster, variables, tmp_path, ours):
    is_open_mpi = not variables and launchers.is_open_mpi()
    (tmp_path / "file").write_text("gamma:1\nbeta:2\n")
    words = "-H gamma:1,beta:2" if is_open_mpi else f"-machinefile {tmp_path}/file"
    job = cluster.perseusrun("--mpi", "-np", 3, *ours, "--mpi-args", words, *WHERE, **variables)
    assert places(job)[0] == ["gamma", "beta", "beta"]


# mpirun gets no time between ssh's words and its exit, as on a busy host.
FAILING_SSH = """#!/bin/sh
[ "$1" = -G ] && exit 255
kill -STOP $PPID
(while grep -q ') [^Z]' /proc/$$/stat; do sleep 0.01; done; kill -CONT $PPID) >/dev/null 2>&1 &
echo "Too many authentication failures" >&2
exit 255
"""


def test_why_ssh_has_failed_is_shown_however_late_mpirun_notices(cluster, variables, tmp_path):
    (tmp_path / "ssh").write_text(FAILING_SSH)
    (tmp_path / "ssh").chmod(0o755)
    command = [sys.executable, "-m", "perseus.launch", "--mpi", "-np", 1, "-H", "beta", "true"]
    path = f"{tmp_path}:{variables.get('PATH', os.environ['PATH'])}"
    job = Processes([cluster.hosts[0].command(*command)], **{**variables, "PATH": path}).finish(60)
    assert any(job.codes) and "Too many authentication failures" in job.output, job.output


SUM = """
import torch, perseus.torch.horovod as hvd
hvd.init()
total = hvd.allreduce(torch.full((300_000,), 1.0 + hvd.rank()), op=hvd.Sum)
assert hvd.size() == 3 and hvd.mpi_enabled() and total.unique() == 6
"""


@pytest.mark.slow
def test_a_job_on_intel_mpi(cluster, intel):
    command = [sys.executable, "-c", SUM]
    job = cluster.perseusrun("--mpi", "-np", 3, "-H", "alpha,beta:2", *command, **intel)
    assert "3 ranks on 2 hosts; transport shared memory and MPI" in job.succeed()
    assert "3 ranks" in Processes([["mpirun", "-np", 3, *command]], **intel).succeed()


def test_one_node_of_a_slurm_allocation(slurm, variables):
    command = shlex.join([sys.executable, "-m", "perseus.launch", "--mpi", "-np", "3", *WHERE])
    first = variables.get("PATH", os.environ["PATH"]).partition(":")[0]
    assert places(slurm.run(f"PATH={first}:$PATH salloc -N2 {command}"))[0] == ["alpha"] * 3
