"""Real jobs that get SIGTERM or SIGKILL, and are started again."""

import contextlib
import os
import random
import shlex
import signal
import sys
import time
from pathlib import Path

import pytest

from perseus.transport.resources import process_status
from support import launchers
from support import surviving_program as program
from support.processes import TESTS, is_running
from support.surviving import KINDS_TO_KILL, SurvivingJob, kill_and_resume, on_hosts

ENDLESS = {"steps": 10**6, "pause": 0.02}
SAVED = "perseusrun: the job was stopped by SIGTERM, and has saved its last commit"


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.fixture
def job(tmp_path):
    return SurvivingJob(tmp_path, PERSEUS_WIRE_BITS="32")


def over_mpi(size, command):
    launchers.require_mpirun()
    return launchers.perseusrun(size, ["--mpi", *command])


def children_of(pid):
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return [int(child) for task in tasks for child in (task / "children").read_text().split()]


@pytest.mark.parametrize("kind", ["residuals", *map(slow, list(KINDS_TO_KILL)[1:])])
def test_kills_of_the_whole_job(tmp_path, kind):
    kill_and_resume(tmp_path, kind, random.Random(1), kills=3)


@pytest.mark.parametrize(
    "launch",
    [
        on_hosts(1, 1, least=2),
        slow(on_hosts(2)),
        slow(over_mpi),
        slow(launchers.mpirun),
        slow(launchers.torchrun),
    ],
    ids=["elastic", "fixed", "perseusrun --mpi", "mpirun", "torchrun"],
)
def test_sigterm_to_the_launcher(job, launch):
    # These two signal a rank's whole process group, which a warm rank is not in.
    is_foreign = launch in (launchers.mpirun, launchers.torchrun)
    job.start(
        2, launch, sys.executable if is_foreign else None, **ENDLESS, loader=1, commit_every=4
    )
    job.until(lambda: job.last_step() > 5)
    job.processes.children[0].terminate()
    output = job.processes.finish().output
    assert "stopping on SIGTERM" in output or is_foreign, output
    assert is_foreign or (job.processes.codes, SAVED in output) == ([0], True), output
    assert job.last_step() % 4 == 0
    job.resume(3, at=job.last_step())


@pytest.mark.slow
def test_sigterm_from_slurm(job, slurm):
    (job.folder / "plan.json").write_text('{"steps": 1000000, "pause": 0.02, "loader": 1}')
    (job.folder / "events").touch()
    command = shlex.join([sys.executable, "-m", program.__name__, str(job.folder)])
    job.processes = slurm.run(f"srun -N2 -n2 {command}", PYTHONPATH=str(TESTS), **job.variables)
    job.until(lambda: job.last_step() > 5)
    slurm.run("scancel --user root").succeed()
    job.processes.finish()
    job.resume(1, at=job.last_step())


def test_sigterm_again_and_again_to_all_processes_of_the_ranks(job):
    job.start(2, on_hosts(1, 1, least=1), **ENDLESS, loader=1, commit_every=5, ballast=1 << 22)
    job.until(lambda: job.last_step() > 5)
    pids = [each for pid in job.pids() for each in (pid, *children_of(pid))]
    assert len(pids) == 4
    while "stopping on SIGTERM" not in job.processes.output and None in job.processes.codes:
        for pid in pids:
            if is_running(pid):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGTERM)
        time.sleep(0.002)
    output = job.processes.succeed()
    assert SAVED in output and "left out" not in output and job.last_step() % 5 == 0
    step = job.last_step()
    job.start(1, steps=step, ballast=1 << 22).processes.succeed()
    assert job.events("start")[0]["step"] == step
    job.require_one_process(step)


def test_one_rank_of_a_fixed_job_stops_all_and_its_own_handler_comes_last(job):
    job.start(2, steps=20, commit_every=3, signals=[(1, 4, "SIGTERM")], handler=7)
    output = job.processes.finish().output
    assert job.last_step() == 6 and job.processes.codes == [7], output
    assert (
        "[1]<stdout>:own handler finds ['state0-00000001.ckpt', 'state0-00000002.ckpt']" in output
    )
    assert "[0]<stdout>:own handler" not in output
    job.resume(2, at=6)


@pytest.mark.parametrize("is_nested", [False, True], ids=["one function", "one inside another"])
def test_workers_leave_an_elastic_job_and_no_step_is_lost(job, is_nested):
    """Rank 0 goes first, and its neighbour stays."""
    signals = [(0, 4, "SIGTERM"), (2, 10, "SIGTERM")]
    plan = {"steps": 15, "commit_every": 3, "signals": signals, "nested": is_nested}
    job.start(3, on_hosts(2, 1, least=1), **plan)
    output = job.processes.succeed()
    starts = [(each["step"], each["size"]) for each in job.events("start") if each["rank"] == 0]
    assert starts == [(0, 3), (6, 2), (12, 1)]
    assert [each["step"] for each in job.events("step") if each["rank"] == 0] == [*range(1, 16)]
    assert output.count("leaves on SIGTERM") == 2
    assert not any(word in output for word in ("left out", "trying again", "stopped", "warning"))
    job.require_one_process(15)
    job.resume(2, at=15, more=0)


@pytest.mark.slow
@pytest.mark.parametrize("least", [None, 1], ids=["fixed", "elastic"])
def test_a_host_that_shuts_down_signals_its_agent_too(job, least):
    job.start(2, on_hosts(1, 1, least=least), sys.executable, steps=150, pause=0.02, loader=1)
    job.until(lambda: job.last_step() > 5)
    rank = job.pids()[0]
    agent = int(process_status(rank)[1])
    for pid in (*children_of(rank), rank, agent, int(process_status(agent)[1])):
        os.kill(pid, signal.SIGTERM)
    output = job.processes.succeed()
    assert (SAVED in output, job.last_step() == 150) == (not least, bool(least)), output
    assert "left out" not in output
    job.resume(2, at=job.last_step())


@pytest.mark.parametrize("name", ["SIGKILL", slow("SIGTERM")])
def test_sigterm_while_too_few_workers_wait(job, name):
    job.start(2, on_hosts(1, 1, least=2), steps=20, signals=[(0, 7, name)])
    job.until(lambda: "waiting for more workers" in job.processes.output)
    job.processes.children[0].terminate()
    assert SAVED in job.processes.succeed()
    job.resume(2, at=7 if name == "SIGKILL" else 8)


@pytest.mark.slow
def test_a_job_that_fails_stays_a_failure_but_its_survivor_saves(job):
    def launch(size, command):
        return on_hosts(1, 1, least=2)(size, ["--elastic-timeout", 1, *command])

    job.start(2, launch, steps=20, signals=[(0, 7, "SIGKILL")])
    assert job.processes.finish().codes == [137]
    job.resume(1, at=7)


@pytest.mark.slow
def test_a_reset_does_not_go_back_to_the_disk(job):
    """The newcomer takes the place of rank 0, which wrote only the first commit."""

    def launch(size, command):
        return on_hosts(1, 1, least=2)(size, ["--blacklist-cooldown-range", 0.1, 0.1, *command])

    job.start(2, launch, steps=12, signals=[(0, 7, "SIGKILL")]).processes.succeed()
    assert [each["step"] for each in job.events("start")] == [0, 0, 7, 7]
    job.resume(2, at=12)


@pytest.mark.slow
def test_without_a_folder_sigterm_ends_a_rank_at_once(tmp_path):
    job = SurvivingJob(tmp_path, PERSEUS_CHECKPOINT_DIR="")
    job.start(2, steps=20, signals=[(1, 4, "SIGTERM")])
    assert job.processes.finish().codes == [128 + signal.SIGTERM] and job.last_step() == 4


@pytest.mark.slow
def test_a_stop_that_cannot_save_does_not_pass_for_clean(job):
    job.start(2, **ENDLESS)
    job.until(lambda: job.last_step() > 5 and list(job.checkpoints.glob("*.ckpt")))
    job.checkpoints.rename(job.folder / "moved")
    job.checkpoints.touch()
    job.processes.children[0].terminate()
    assert job.processes.finish().codes == [128 + signal.SIGTERM]
    assert "cannot write the checkpoint" in job.processes.output


@pytest.mark.slow
def test_a_rank_that_raises_before_its_next_commit_saves_its_last(job):
    job.start(1, steps=20, commit_every=3, signals=[(0, 7, "SIGTERM"), (0, 8, "raise")])
    assert job.processes.finish().codes == [1] and "out of data" in job.processes.output
    job.resume(2, at=6)


@pytest.mark.slow
def test_a_second_job_is_kept_out(job, tmp_path):
    job.start(1, **ENDLESS)
    job.until(lambda: job.last_step() > 1)
    second = SurvivingJob(tmp_path / "second", **job.variables).start(2, steps=3)
    assert second.processes.finish().output.count("CheckpointError: another job is using") >= 2
    job.processes.children[0].terminate()
    job.processes.succeed()
    job.resume(1, at=job.last_step())
