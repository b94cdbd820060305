"""`perseus check`: once for real, and then with one part broken at a time and no ranks."""

import dataclasses
import os
import re
import sys

import pytest
import torch

from perseus import _core, cli, settings
from perseus.check import machine, rank, self_test
from perseus.check.finding import Finding
from perseus.torch import cuda
from perseus.transport import mpi_library
from support import launchers
from support.processes import Processes, clean_environment, is_running, wait_until


def test_all_is_well_even_as_root_and_inside_another_job():
    launchers.require_mpirun()
    no_leave = ["env", "-u", "OMPI_ALLOW_RUN_AS_ROOT", "-u", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"]
    output = Processes(
        [[*no_leave, sys.executable, "-m", "perseus", "check"]],
        PERSEUS_CHANGE_HVD_ALLGATHER="0",
        PERSEUS_USE_DDP_LAUNCHER="1",
        RANK="3",
        WORLD_SIZE="8",
    ).succeed(200)
    assert re.findall(r"(\w+) +passed on 2 ranks", output) == ["perseusrun", "mpirun"]
    assert torch.__version__ in output and _core.kernel_name() in output
    assert re.search(r"PERSEUS_CHANGE_HVD_ALLGATHER +off \(set to '0'\)", output)
    assert re.search(r"PERSEUS_ALLREDUCE_STREAMS +4 \(default\)", output)
    for field in dataclasses.fields(settings.Settings):
        assert field.metadata.get("variable", "") in output


def test_without_torch(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('no libtorch')")
    command = [sys.executable, "-m", "perseus", "check"]
    check = Processes([command], PYTHONPATH=str(tmp_path), PATH=str(tmp_path)).finish()
    assert check.codes == [1] and "no libtorch" in check.output
    assert check.output.endswith("Problems: import\n")


@pytest.fixture
def check(monkeypatch, tmp_path, capsys):
    """Runs in this process, with `mpirun` a shell script if given, and perseusrun's test passed."""
    for name in os.environ.keys() - clean_environment().keys():
        monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(
        self_test,
        "run",
        lambda name, *rest, run=self_test.run: (
            Finding(name, "passed") if name == "perseusrun" else run(name, *rest)
        ),
    )

    def run(*options, mpirun=None, mpi4py="Open MPI", **variables):
        if mpirun:
            script = f'#!/bin/sh\n[ "$1" != --version ] || {{ echo Open MPI; exit; }}\n{mpirun}\n'
            (tmp_path / "mpirun").write_text(script)
            (tmp_path / "mpirun").chmod(0o755)
        if isinstance(mpi4py, str):
            monkeypatch.setattr(mpi_library, "name", lambda _: mpi4py)
        for name, text in variables.items():
            monkeypatch.setenv(name, text)
        return cli.main(["check", *options]), capsys.readouterr().out

    return run


def test_a_machine_needs_no_mpi(check):
    code, output = check()
    assert code == 0 and "there is no mpirun on PATH. Install" in output


def test_every_bad_value_is_named_and_no_rank_starts(check):
    code, output = check(PERSEUS_ALLREDUCE_STREAMS="13", PERSEUS_NCCL_LIBRARY="/nothing")
    assert code == 1 and "from 1 to 12" in output and "passed" not in output
    assert output.endswith("Problems: PERSEUS_ALLREDUCE_STREAMS, PERSEUS_NCCL_LIBRARY\n")


def test_unknown_variables(check):
    code, output = check(HOROVOD_WITH_PYTORCH="1")
    assert code == 0 and "HOROVOD_WITH_PYTORCH" in output
    code, output = check(PERSEUS_ALLREDUCE_STREAM="2")
    assert code == 1 and "The nearest is PERSEUS_ALLREDUCE_STREAMS" in output


@pytest.mark.parametrize(
    ("mpirun", "complaint"),
    [
        ("echo no slots; exit 3", "exit code 3\n      no slots"),
        (f"echo {self_test.success_of(0)}", "no result from rank 1"),
    ],
)
def test_an_mpirun_that_fails(check, mpirun, complaint):
    code, output = check(mpirun=mpirun)
    assert code == 1 and complaint in output


def test_an_mpirun_that_hangs_is_ended_with_its_children(check):
    code, output = check("--timeout", "1", mpirun="/bin/sleep 100 & echo child $!; wait")
    assert code == 1 and "no end after 1 s" in output
    child = re.search(r"child (\d+)", output)[1]
    assert wait_until(lambda: not is_running(child), 10)


def test_an_mpirun_of_another_mpi(check):
    code, output = check(mpirun="exit", mpi4py="MPICH 4.3")
    assert code == 1 and "mpi4py loads MPICH, but mpirun is Open MPI's" in output


@pytest.mark.parametrize(
    ("source", "seconds", "complaint"),
    [
        ("raise RuntimeError('no libmpi')", "60", "RuntimeError: no libmpi"),
        ("import time; time.sleep(100)", "1", "took more than 1 s"),
    ],
)
def test_a_broken_mpi4py(check, tmp_path, source, seconds, complaint):
    (tmp_path / "mpi4py.py").write_text(source)
    code, output = check("--timeout", seconds, mpirun="exit", mpi4py=None, PYTHONPATH=str(tmp_path))
    assert code == 1 and complaint in output


def test_a_gpu_with_an_old_driver_or_no_nccl(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.1")
    monkeypatch.setattr(cuda, "has_gpu", lambda: True)
    monkeypatch.setattr(_core, "usable_nccl_version", lambda *_: 0)
    monkeypatch.setattr(_core, "usable_driver_version", lambda: 0)
    assert [each.subject for each in machine.transports() if each.is_problem] == ["CPU-Reduce"]
    monkeypatch.setattr(_core, "usable_driver_version", lambda: 12010)
    *_, cpu_reduce, nccl = machine.transports()
    assert cpu_reduce.text == "usable" and "Install nvidia-nccl" in nccl.text


def test_a_wrong_result_fails_a_rank(monkeypatch):
    monkeypatch.setattr(rank.hvd, "rank", lambda: 0)
    monkeypatch.setattr(rank.hvd, "size", lambda: 2)
    for name in ("allreduce", "allgather", "broadcast"):
        monkeypatch.setattr(rank.hvd, name, lambda tensor, *_, **__: tensor)
    with pytest.raises(SystemExit, match=r"allreduce \(Sum\) of 5 elements on cpu is wrong"):
        rank.require_right_results("cpu")


def test_local_ignores_a_launcher(check):
    code, output = check("--local", RANK="1", WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    assert code == 0 and "perseusrun     passed" in output
