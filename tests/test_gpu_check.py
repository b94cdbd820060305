"""The logic of scripts/gpu-check, and the arithmetic of its benchmark of idle time."""

import contextlib
import faulthandler
import json
import os
import re
import sys
import time

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from support.jobs import TWO_RANKS
from support.processes import ROOT, Processes, is_running, wait_until

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(ROOT / "scripts")
    patch.syspath_prepend(ROOT / "benchmarks")
    from gpu_check import parts
    from gpu_check.runner import Runner, Stage

    from gpu_trace import Times, times_in

LEAVES_AN_ORPHAN = "setsid sh -c 'sleep 600 & echo orphan $!'; sleep 600"
TESTS = """
import os, time, pytest

def test_fails(): raise ValueError("the cause")
def test_hangs(): time.sleep(600)
def test_skips(): pytest.skip("the reason")
def test_passes(): pass
def test_crashes(): os._exit(7)
def test_is_not_reached(): pass
"""


def shell(name, command, seconds=60, **options):
    return Stage(name, ["sh", "-c", command], seconds, **options)


def summary_of(runner, capsys):
    """The exit status, what came before the summary, and that without its times."""
    status = runner.sum_up()
    before, _, summary = capsys.readouterr().out.partition("Summary\n")
    lines = re.sub(r"  \d+ s\b| \(\d+ s\)", "", summary).splitlines()
    return status, before, [" ".join(line.split()) for line in lines]


def test_it_goes_on_after_a_failure_and_a_hang_and_leaves_no_process(capsys):
    runner = Runner()
    runner.run_all(
        [
            shell("fails", "echo OSError: the cause >&2; echo more; exit 3"),
            shell("hangs", LEAVES_AN_ORPHAN, 1),
            Stage("absent", ["/no/such/program"], 60),
            shell("unfit", "exit 1", why_left_out="it needs two GPUs"),
            shell("passes", "true"),
        ]
    )
    status, before, summary = summary_of(runner, capsys)
    orphan = re.search(r"hangs \| orphan (\d+)", before)[1]
    assert wait_until(lambda: not is_running(orphan), 10)
    assert status == 1 and summary == [
        "fails FAILED exit status 3",
        "OSError: the cause",
        "hangs FAILED stopped at its deadline of 1 s",
        f"orphan {orphan}",
        "absent FAILED [Errno 2] No such file or directory: '/no/such/program'",
        "unfit left out, since it needs two GPUs",
        "passes passed",
        "FAILED: fails, hangs, absent",
    ]


def test_stages_side_by_side_print_as_they_go(tmp_path, capsys):
    def say_and_wait(word, own, other):
        return f"echo {word}; sleep 0.3; touch {tmp_path}/{own}; {wait_for(other)}"

    def wait_for(name):
        return f"until [ -e {tmp_path}/{name} ]; do sleep 0.01; done"

    first = shell("first", f"{say_and_wait('one', 'a', 'b')}; echo three")
    second = shell("second", f"{wait_for('a')}; {say_and_wait('two', 'b', 'b')}")
    (runner := Runner()).run_all([first, second], 2)
    status, before, summary = summary_of(runner, capsys)
    assert re.findall("one|two|three", before) == ["one", "two", "three"]
    assert (status, summary[-1]) == (0, "Passed")


@pytest.mark.parametrize(
    ("seconds", "first", "reason"),
    [
        (0.3, shell("first", "sleep 600"), "the check's time is up"),
        (60, shell("first", "false", is_vital=True), "'first' failed"),
    ],
)
def test_what_ends_the_whole_check(capsys, seconds, first, reason):
    (runner := Runner(seconds)).run_all([first, shell("second", "true")])
    status, _, summary = summary_of(runner, capsys)
    assert (status, summary[1]) == (1, f"second FAILED not started, since {reason}")


def test_each_test_gets_a_line_even_if_pytest_dies(tmp_path, capsys, monkeypatch):
    (tmp_path / "test_all.py").write_text(TESTS)
    (tmp_path / "test_broken.py").write_text("import no_such_package")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "scripts"))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    command = parts.pytest_command(1, f"--rootdir={tmp_path}", str(tmp_path))
    (runner := Runner()).run(Stage("tests", command, 60))
    status, before, summary = summary_of(runner, capsys)
    assert "skipped test_all.py::test_skips (the reason)" in before
    assert "passed test_all.py::test_passes" in before
    assert status == 1 and summary.pop(6).startswith("Failed: Timeout")
    assert summary == [
        "tests FAILED exit status 7; 1 passed, 4 failed, 1 skipped, 1 not run",
        "test_broken.py",
        "ModuleNotFoundError: No module named 'no_such_package'",
        "test_all.py::test_fails",
        "ValueError: the cause",
        "test_all.py::test_hangs",
        "test_all.py::test_crashes",
        "(it did not finish)",
        "FAILED: tests",
    ]


def test_ranks_that_hang_show_their_stacks_and_are_replaced(pools):
    def stuck_here():
        print("stuck", flush=True)
        time.sleep(600)

    with contextlib.closing(type(pools)(None)) as own:
        job = own[TWO_RANKS]
        job.run(lambda: faulthandler.enable())
        job.start(range(2), stuck_here)
        assert wait_until(lambda: job.processes.output.count("stuck") == 2, 30)
        assert set(re.findall(r"\[(\d)\].* in stuck_here", own.abandon())) == {"0", "1"}
        assert own[TWO_RANKS].run(lambda: 1) == [1, 1]


def check(*arguments, python=sys.executable):
    job = Processes([[ROOT / "scripts/gpu-check", *arguments]], PYTHON=str(python)).finish(30)
    return job.codes[0], job.output


def test_the_list_and_an_unknown_part():
    status, output = check("--quick", "--list")
    names = [line.split()[0] for line in output.splitlines()]
    assert (status, names) == (0, ["kernels", "packing", "training", "idle"])
    status, output = check("kernels", "colonels")
    assert status == 2 and "no part 'colonels'; the parts are kernels, packing" in output


def test_missing_packages_are_named_before_anything_runs(tmp_path):
    bare = tmp_path / "python"
    bare.write_text(f'#!/bin/sh\nexec {sys.executable} -S "$@"\n')
    bare.chmod(0o755)
    status, output = check("--quick", python=bare)
    assert status == 2 and "package torch " in output and "package pytest-timeout " in output
    assert "pytest" not in check("idle", python=bare)[1].replace(os.fspath(tmp_path), "")


def event(kind, name, begin, end):
    return {
        "ph": "X",
        "cat": kind,
        "name": name,
        "ts": 1e12 + begin * 1e3,
        "dur": (end - begin) * 1e3,
    }


def test_idle_time_is_what_no_work_of_the_gpu_covers():
    events = [
        event("kernel", "ncclDevKernel_AllReduce_Sum_f32_RING_LL", 3, 10),
        event("kernel", "gemm", 0, 4),
        event("kernel", "pack, on another stream", 1, 2),
        event("gpu_memcpy", "Memcpy DtoD", 6, 8),
        event("gpu_memset", "Memset", 16, 18),
        event("gpu_user_annotation", "Optimizer.step", 0, 18),
        event("cuda_runtime", "cudaDeviceSynchronize", -50, 50),
        {"ph": "f", "cat": "ac2g", "name": "ac2g", "ts": 0},
        {"ph": "M", "name": "process_name"},
    ]
    found = times_in({"traceEvents": events}, steps=2)
    assert (found, found.step) == (Times(computing=4, only_communicating=2, idle=3), 9)
    with pytest.raises(ValueError, match="no work on the GPU"):
        times_in({"traceEvents": events[-4:]}, steps=2)


@pytest.mark.recent_torch
def test_a_pause_is_idle_time_in_a_trace_that_torch_has_written(tmp_path):
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        torch.ones(9)
        time.sleep(0.05)
        torch.ones(9)
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    found = times_in(json.loads((tmp_path / "trace.json").read_text()), 1, ["cpu_op"])
    assert 50 <= found.idle < 50_000 and found.computing > 0
