"""perseusrun in each of its ways to start ranks, which here are small scripts with no torch."""

import contextlib
import functools
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support import launchers
from support.launchers import run_perseusrun
from support.processes import Processes, clean_environment, marked_processes, wait_until


@pytest.fixture(params=["Gloo", "MPI", "Gloo, ssh", "MPI, ssh"])
def launch(request):
    """Starts 3 ranks, on `hosts`. Open MPI would give the launcher's host the first ranks."""
    flags = ["-np", "3"]
    if "MPI" in request.param:
        launchers.require_mpirun()
        flags.append("--mpi")
    if "ssh" not in request.param:
        start = functools.partial(run_perseusrun, *flags)
        start.hosts = [os.uname().nodename] * 3
        return start
    last = "gamma" if "MPI" in request.param else "alpha"
    cluster = request.getfixturevalue("cluster")
    start = functools.partial(cluster.perseusrun, *flags, "-H", f"beta:2,{last}:4")
    start.hosts = ["beta", "beta", last]
    return start


def printed(job):
    return dict(re.findall(r"^\[(\d+)\]<stdout>:(.*)$", job.output, re.MULTILINE))


REPORT = "import json, os, sys; print(json.dumps([sys.argv[1:], os.getcwd(), dict(os.environ)]))"
AWKWARD = [
    "-np",
    "--",
    "a b",
    "$HOME",
    "'; exit 1",
    '"',
    "*",
    "",
    ":",
    "\u2013x",
    "a\nb",
    "\\",
    "\udcff",
]


def test_what_each_rank_is_given(launch, tmp_path):
    folder = tmp_path / "a '$folder"
    folder.mkdir()
    value = "two\nlines; '$x'"
    job = launch(
        sys.executable, "-c", REPORT, *AWKWARD, cwd=folder, NCCL_DEBUG=value, OMP_NUM_THREADS=""
    )
    job.succeed()
    reports = [json.loads(printed(job)[str(rank)]) for rank in range(3)]
    names = ["RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE"]
    places = ["".join(variables[f"HOROVOD_{name}"] for name in names) for *_, variables in reports]
    assert places == (
        ["030202", "131201", "230112"] if "beta" in launch.hosts else ["030301", "131301", "232301"]
    )
    for arguments, current, variables in reports:
        assert (arguments, current, variables["NCCL_DEBUG"]) == (AWKWARD, str(folder), value)
        share = len(os.sched_getaffinity(0)) // int(variables["HOROVOD_LOCAL_SIZE"])
        assert 1 <= int(variables["OMP_NUM_THREADS"]) <= max(share, 1)
        assert "PERSEUS_JOB_SECRET" not in variables
        assert variables["PATH"].endswith(os.environ["PATH"])
    if "beta" in launch.hosts:
        assert [variables["HOROVOD_HOSTNAME"] for *_, variables in reports] == launch.hosts
        assert "Welcome" not in "".join(printed(job).values())


def test_threads():
    command = ["-np", "1", "--no-prefix", "sh", "-c", "echo $OMP_NUM_THREADS"]
    assert run_perseusrun(*command, OMP_NUM_THREADS="7").succeed() == "7\n"
    core = min(os.sched_getaffinity(0))
    confined = ["taskset", "-c", core, sys.executable, "-m", "perseus.launch", *command]
    assert Processes([confined], OMP_NUM_THREADS="").succeed() == "1\n"


def test_rank_0_gets_the_input(launch, tmp_path):
    (tmp_path / "input").write_bytes(bytes(300_000))
    with (tmp_path / "input").open() as stream:
        job = launch("wc", "-c", stdin=stream)
    job.succeed()
    assert printed(job) == {"0": "300000", "1": "0", "2": "0"}


# With a child that has left the process group and lost its parent, and one that is stopped.
BUSY = "(setsid sleep 600 &); sh -c 'kill -STOP $$' & sleep 600 & echo busy; "


def start_busy(launch, folder, script):
    job = launch("sh", "-c", script, TMPDIR=str(folder))
    assert wait_until(lambda: job.output.count("busy") == 3 or any(job.codes), 60), job.output
    return job


def assert_nothing_is_left(folder):
    assert wait_until(lambda: not marked_processes(str(folder)), 30)
    assert not list(folder.glob("perseus*"))


def test_a_failure_ends_all_and_is_summed_up(launch, tmp_path):
    failure = 'if [ $HOROVOD_RANK = 1 ]; then echo out; printf "of data" >&2; exit 7; fi; wait'
    job = start_busy(launch, tmp_path, BUSY + failure)
    assert job.finish(60).codes == [7]
    summary = job.output[job.output.index("perseusrun: the job failed") :].splitlines()
    assert summary[0].endswith(f"rank 1 on host {launch.hosts[1]} exited with code 7")
    assert sorted(summary[2:5]) == ["    busy", "    of data", "    out"]
    assert summary[5:] == ["  Ranks 0, 2: stopped"]
    assert_nothing_is_left(tmp_path)


def test_the_first_of_several_failures_counts():
    script = "[ $HOROVOD_RANK = 1 ] && kill -9 $$; sleep 1; exit 5"
    job = run_perseusrun("-np", "2", "sh", "-c", script).finish()
    assert job.codes == [137]
    assert (
        "was killed by signal 9 (SIGKILL)" in job.output
        and "Rank 0: exited with code 5" in job.output
    )


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_launcher_leaves_nothing(launch, tmp_path, number):
    job = start_busy(launch, tmp_path, f"trap 'echo saved; exit' INT TERM; {BUSY} wait")
    os.killpg(job.children[0].pid, number)
    job.finish(60)
    if number != signal.SIGKILL:
        assert job.codes == [128 + number] and job.output.count("saved") == 3
    assert_nothing_is_left(tmp_path)


WITH_A_CHILD = """
import signal, subprocess, sys, time
child, heard = subprocess.Popen(["sleep", "600"]), []
for number in (signal.SIGUSR2, signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, lambda number, _: heard.append(number))
for count, word in ((1, "busy"), (2, "warned")):
    print(word)
    while len(heard) < count:
        time.sleep(0.01)
time.sleep(0.3)
print("saved", child.poll(), *heard)
"""


def test_a_signal_spares_a_programs_children_and_its_pipe_until_it_has_ended(launch, tmp_path):
    (tmp_path / "train.py").write_text(WITH_A_CHILD)
    number = signal.SIGHUP if "gamma" in launch.hosts else signal.SIGTERM
    job = start_busy(launch, tmp_path, f'"{sys.executable}" {tmp_path}/train.py | cat; echo next')
    job.children[0].send_signal(signal.SIGUSR2)
    assert wait_until(lambda: job.output.count("warned") == 3, 30), job.output
    job.children[0].send_signal(number)
    assert job.finish(30).codes == [128 + number]
    assert list(printed(job).values()) == [f"saved None {signal.SIGUSR2:d} {number:d}"] * 3
    assert_nothing_is_left(tmp_path)


def test_a_second_ctrl_c_kills_ranks_that_ignore_the_first(tmp_path):
    launch = functools.partial(run_perseusrun, "-np", "3")
    job = start_busy(
        launch, tmp_path, "trap 'echo heard' INT USR1; echo busy; while :; do sleep 1; done"
    )
    for count, number in ((3, signal.SIGUSR1), (6, signal.SIGINT)):
        job.children[0].send_signal(number)
        assert wait_until(lambda count=count: job.output.count("heard") == count, 30)
    time.sleep(1.1)
    job.children[0].send_signal(signal.SIGINT)
    assert job.finish(7).codes == [130]
    assert_nothing_is_left(tmp_path)


@pytest.mark.parametrize("generation", [1, 2])
def test_either_half_of_an_agent_clears_up_after_the_other(tmp_path, generation):
    job = start_busy(functools.partial(run_perseusrun, "-np", "3"), tmp_path, BUSY + "wait")
    pid = job.children[0].pid
    for _ in range(generation):
        pid = int(subprocess.check_output(["ps", "-o", "pid=", "--ppid", str(pid)]))
    os.kill(pid, signal.SIGKILL)
    assert any(job.finish(30).codes) and "the job failed" in job.output
    assert_nothing_is_left(tmp_path)


@pytest.mark.parametrize("controller", ["--gloo", "--mpi"])
def test_a_program_under_a_script_has_time_to_save_when_all_processes_are_signalled(
    tmp_path, controller
):
    """As a batch system does it: a warning, and then SIGTERM, here twice."""
    if controller == "--mpi":
        launchers.require_mpirun()
    program = (
        "import signal, time; signal.signal(10, lambda *_: None); signal.pthread_sigmask(0, [15]); "
        "print('busy'); signal.sigwait([15]); time.sleep(2.5); print('saved')"
    )
    script = f'trap : USR1; "{sys.executable}" -c "{program}"; true'
    job = start_busy(functools.partial(run_perseusrun, controller, "-np", "3"), tmp_path, script)
    for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGTERM):
        assert job.codes == [None]
        for pid in marked_processes(str(tmp_path)):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
        time.sleep(0.2)
    assert job.finish(30).output.count("saved") == 3
    assert_nothing_is_left(tmp_path)


def test_a_second_ctrl_c_ends_a_launcher_whose_output_is_not_read(tmp_path):
    command = [sys.executable, "-m", "perseus.launch", "-np", "1", "yes"]
    environment = clean_environment(TMPDIR=str(tmp_path))
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as launcher:
        launcher.stdout.readline()
        for _ in range(2):
            time.sleep(1.2)
            launcher.send_signal(signal.SIGINT)
        assert launcher.wait(15) == 130
    assert_nothing_is_left(tmp_path)


def test_no_mpirun_and_no_working_folder(tmp_path):
    job = run_perseusrun("--mpi", "-np", "1", "true", PATH=str(tmp_path)).finish()
    assert job.output.startswith("perseusrun: there is no mpirun on PATH")
    launch = [sys.executable, "-m", "perseus.launch", "-np", "1", "true"]
    job = Processes([["sh", "-c", 'rmdir "$PWD" && exec "$@"', "sh", *launch]], tmp_path)
    assert "cannot enter" in job.succeed()


@pytest.mark.parametrize(
    ("script", "complaint"),
    [
        ("echo LAM 7.1", "is neither Open MPI's nor MPICH's; its version is: LAM 7.1"),
        ("echo no libmpi.so >&2; exit 127", "--version` failed (exit code 127). no libmpi.so"),
        ("exec /bin/sleep 100", "--version` failed (no end after 1 s)."),
    ],
)
def test_an_unusable_mpirun(tmp_path, script, complaint):
    (tmp_path / "mpirun").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "mpirun").chmod(0o755)
    flags = "--mpi", "--start-timeout", "1", "-np", "1"
    job = run_perseusrun(*flags, "true", PATH=str(tmp_path)).finish()
    assert job.codes == [1] and complaint in job.output


def test_a_reader_that_leaves_ends_the_job(tmp_path):
    command = [sys.executable, "-m", "perseus.launch", "-np", "2", "yes"]
    environment = clean_environment(TMPDIR=str(tmp_path))
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as launcher:
        assert launcher.stdout.readline().endswith(b"<stdout>:y\n")
        launcher.stdout.close()
        assert launcher.wait(60) == 128 + signal.SIGPIPE
    assert_nothing_is_left(tmp_path)


@pytest.mark.parametrize(("program", "code"), [("./missing", 127), ("/", 126)])
def test_a_command_that_cannot_run(program, code):
    job = run_perseusrun("-np", "2", program).finish()
    assert job.codes == [code] and f"cannot run '{program}'" in job.output


def test_commands_that_only_a_shell_would_take(tmp_path):
    (tmp_path / "script").write_text('echo "$A $1"')
    (tmp_path / "script").chmod(0o755)
    command = ["-np", "1", "--no-prefix"]
    assert run_perseusrun(*command, "./script", "$x", cwd=tmp_path, A="a").succeed() == "a $x\n"
    assert run_perseusrun(*command, "A=b", "./script", "y", cwd=tmp_path).succeed() == "b y\n"


@pytest.mark.parametrize("controller", ["--gloo", "--mpi"])
@pytest.mark.parametrize(
    ("host", "cause"),
    [("delta", "No route to host|timed out"), ("nobody@beta", "Permission denied")],
)
def test_a_host_that_cannot_be_used_is_named_and_no_rank_starts(cluster, controller, host, cause):
    with cluster.hosts[3].cut_off():
        job = cluster.perseusrun(
            controller, "-np", "2", "-H", f"alpha,{host}", "echo", "ran"
        ).finish(40)
    assert any(job.codes) and not printed(job)
    assert re.search(cause, job.output), job.output
    assert host.rpartition("@")[2] in job.output[job.output.index("perseusrun: ") :]


def test_no_secret_or_value_is_on_a_command_line(launch, tmp_path):
    job = launch("sh", "-c", "echo busy; sleep 600", TMPDIR=str(tmp_path), TOKEN="a-token's-value")
    try:
        assert wait_until(lambda: job.output.count("busy") == 3, 60)
        secrets, lines = {b"a-token's-value"}, b""
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                lines += (folder / "cmdline").read_bytes()
                secrets.update(
                    re.findall(b"PERSEUS_JOB_SECRET=([^\0]+)", (folder / "environ").read_bytes())
                )
        secrets.update(path.read_bytes() for path in tmp_path.glob("perseus-*/secret"))
        assert len(secrets) > 1 and not [each for each in secrets if each in lines]
    finally:
        job.stop()


def test_it_imports_neither_torch_nor_mpi():
    modules = "perseus.launch.cli, perseus.launch.agent.main, perseus.launch.function"
    script = f"import sys, {modules}; print({{'torch', 'mpi4py', 'numpy'}} & set(sys.modules))"
    assert Processes([[sys.executable, "-c", script]]).succeed() == "set()\n"
