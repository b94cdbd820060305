"""perseusrun as a command, with ranks that are small shell scripts."""

import json
import signal
import sys

import pytest

from support.processes import Processes, is_running, wait_until


def perseusrun(*arguments, **options):
    return Processes([[sys.executable, "-m", "perseus.launch", *arguments]], **options)


@pytest.mark.parametrize("options", [["-np", "3"], ["-np=3", "--"], ["--num-proc", "3"]])
def test_each_rank_learns_its_place(options):
    output = perseusrun(*options, "sh", "-c", "echo $HOROVOD_RANK/$HOROVOD_SIZE").succeed()
    assert sorted(output.split()) == ["0/3", "1/3", "2/3"]


def test_arguments_stay_text():
    arguments = ["-np", "--", "a b", "$HOME", "'; exit 1", "*", ""]
    echo = [sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv[1:]))"]
    assert json.loads(perseusrun("-np", "1", *echo, *arguments).succeed()) == arguments


@pytest.mark.parametrize(
    ("arguments", "code", "complaint"),
    [
        (["true"], 2, "-np"),
        (["-np", "0", "true"], 2, "'0' is not a whole number of at least 1"),
        (["-np", "2"], 2, "no command"),
        (["-np", "2", "./missing"], 127, "cannot run './missing'"),
        (["-np", "2", "/"], 126, "cannot run '/'"),
    ],
)
def test_bad_command_lines(arguments, code, complaint):
    launcher = perseusrun(*arguments).finish()
    assert launcher.codes == [code]
    assert complaint in launcher.output


LONG_JOB = 'sleep 600 & echo "child $!"; '


def children_of(launcher):
    lines = launcher.output.splitlines()
    return [int(line.split()[1]) for line in lines if line.startswith("child ")]


@pytest.mark.parametrize(
    ("failure", "code", "report"),
    [("exit 7", 7, "rank 1 exited with code 7"), ("kill -9 $$", 137, "rank 1 was killed")],
)
def test_a_failing_rank_ends_the_others_and_their_children(failure, code, report):
    script = f'{LONG_JOB} if [ "$HOROVOD_RANK" = 1 ]; then {failure}; fi; wait'
    launcher = perseusrun("-np", "2", "sh", "-c", script).finish(30)
    assert launcher.codes == [code]
    assert report in launcher.output
    assert len(children_of(launcher)) == 2
    assert wait_until(lambda: not any(map(is_running, children_of(launcher))), 10)


def test_a_signal_reaches_the_ranks_and_nothing_is_left(tmp_path):
    script = f"trap 'echo saved; exit' TERM; {LONG_JOB} wait"
    launcher = perseusrun("-np", "2", "sh", "-c", script, TMPDIR=str(tmp_path))
    assert wait_until(lambda: len(children_of(launcher)) == 2, 30)
    launcher.children[0].send_signal(signal.SIGTERM)
    assert launcher.finish(30).codes == [128 + signal.SIGTERM]
    assert launcher.output.count("saved") == 2
    assert wait_until(lambda: not any(map(is_running, children_of(launcher))), 10)
    assert not list(tmp_path.iterdir())


def test_it_imports_neither_torch_nor_mpi():
    script = "import sys, perseus.launch.cli; print({'torch', 'mpi4py'} & set(sys.modules))"
    assert Processes([[sys.executable, "-c", script]]).succeed() == "set()\n"
