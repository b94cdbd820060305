"""A signal to the launcher lets real ranks go on to a checkpoint, with their children alive."""

import signal
import sys

import pytest

from support import launchers
from support.processes import TESTS, marked_processes, wait_until

PROGRAM = [sys.executable, TESTS / "support/checkpointing_program.py"]
DEAF = (
    "import signal, subprocess, sys; [signal.signal(n, lambda *_: None) for n in (2, 10)]; "
    "subprocess.run(sys.argv[1:])"
)
WRAPPERS = {
    "nothing": [],
    "a script": ["sh", "-c", '"$@" | cat; echo next line', "sh"],
    "timeout": ["timeout", "600"],
    "Python that passes nothing on": [sys.executable, "-c", DEAF],
}


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("flag", "wrapper", "number"),
    [
        ("--min-np=2", "a script", signal.SIGTERM),
        slow("--mpi", "nothing", signal.SIGTERM),
        slow("--mpi", "a script", signal.SIGHUP),
        slow("--gloo", "timeout", signal.SIGTERM),
        slow("--gloo", "Python that passes nothing on", signal.SIGINT),
    ],
)
def test_ranks_reach_their_checkpoint(tmp_path, flag, wrapper, number):
    if flag == "--mpi":
        launchers.require_mpirun()
    job = launchers.run_perseusrun(
        *(flag, "-np", 2, *WRAPPERS[wrapper], *PROGRAM, tmp_path),
        TMPDIR=str(tmp_path),
        SECONDS_TO_SAVE="3" if flag == "--mpi" else "0",  # mpirun is slow to end the other ranks
    )
    for count, each in ((2, signal.SIGUSR1), (4, number)):
        wait_until(lambda count=count: job.output.count("ready") == count or job.codes[0], 90)
        assert job.codes == [None], job.output
        job.children[0].send_signal(each)
    assert job.finish(30).codes == [128 + number]
    assert "saving" in job.output and "next line" not in job.output, job.output
    assert (tmp_path / "checkpoint").read_text() == f"{signal.SIGUSR1:d} {number:d}"
    assert not marked_processes(str(tmp_path))
