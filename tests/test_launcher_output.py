"""Many ranks, one screen."""

import contextlib
import os
import random
import re
import subprocess
import sys

import pytest

from perseus.launch.console import Console
from perseus.launch.hosts import Host
from perseus.launch.plan import LaunchPlan
from support.launchers import run_perseusrun
from support.processes import clean_environment


@pytest.fixture
def console():
    with contextlib.ExitStack() as cleanup:

        def make(**options):
            console = Console(LaunchPlan([], [Host("a", 3)], **options), cleanup)
            console.add(range(3))
            return console

        yield make


@pytest.mark.parametrize("seed", range(10))
def test_lines_stay_whole_however_they_arrive(console, capsys, seed):
    dice, merged = random.Random(seed), console()
    lines = [
        [str(rank) * dice.choice([0, 1, 80, 9000]) + "." for _ in range(30)] for rank in range(3)
    ]
    left = {rank: "\n".join(lines[rank]).encode() for rank in range(3)}
    while left:
        rank, count = dice.choice(list(left)), dice.choice([1, 50, 5000])
        merged.output(rank, "stdout", left[rank][:count])
        left[rank] = left[rank][count:]
        if not left[rank]:
            del left[rank]
            merged.finish(rank)
    output = capsys.readouterr().out
    assert output.count("\n") == 90
    assert [
        re.findall(rf"^\[{rank}\]<stdout>:(.*)$", output, re.MULTILINE) for rank in range(3)
    ] == lines


def test_a_progress_bar_is_shown_at_once_and_redrawn_in_place(console, capsys):
    merged = console()
    for rank, data, shown in [
        (0, b"\r10%", "[0]<stderr>:10%"),
        (0, b"\r20%", "\r[0]<stderr>:20%"),
        (1, b"note\r\n", "\n[1]<stderr>:note\n"),
        (0, b"\r30%\r", "[0]<stderr>:30%"),
        (0, b"100%\r", "\r[0]<stderr>:100%"),
        (0, b"\n", "\n"),
    ]:
        merged.output(rank, "stderr", data)
        assert capsys.readouterr().err == shown
    assert merged.last_lines(0) == ["100%"]


def test_on_a_terminal_ranks_have_one_and_a_prompt_shows():
    script = "import os; print(os.get_terminal_size(1).columns); print(input('name? '))"
    ours, theirs = os.openpty()
    command = [sys.executable, "-m", "perseus.launch", "-np", "1", sys.executable, "-c", script]
    with subprocess.Popen(
        command, env=clean_environment(), stdin=subprocess.PIPE, stdout=theirs
    ) as job:
        os.close(theirs)
        with open(ours, "rb") as terminal:
            prompt = b"[0]<stdout>:68\r\n[0]<stdout>:name? "
            assert terminal.read(len(prompt)) == prompt
            job.communicate(b"Ada\n", 30)
            assert terminal.readline() == b"Ada\r\n"


def test_files_timestamps_and_a_flood(tmp_path):
    script = "seq 100000; printf '\\377' >&2"
    options = ["--output-filename", tmp_path, "--prefix-output-with-timestamp"]
    output = run_perseusrun("-np", "2", *options, "sh", "-c", script).succeed()
    numbers = list(map(str, range(1, 100001)))
    for rank in range(2):
        assert re.findall(rf":\d\d \d{{4}}\[{rank}\]<stdout>:(.*)", output) == numbers
        assert (tmp_path / f"rank.{rank}/stdout").read_text().split() == numbers
        assert (tmp_path / f"rank.{rank}/stderr").read_bytes() == b"\xff"
