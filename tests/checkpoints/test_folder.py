"""Which files are written, read, skipped, refused and removed."""

import contextlib
import functools
import json
import os
import pickle
import random
import resource
import shutil
import subprocess
import sys
import threading
import zlib

import numpy as np
import pytest
import torch

import perseus.torch.horovod as hvd
from perseus.torch.horovod.elastic.checkpoints import files
from support.jobs import ONE_RANK, THREE_RANKS, TWO_RANKS, on_hosts
from support.pool import environment
from support.processes import TESTS, Processes, wait_until
from support.restarts import (
    as_a_new_program,
    contents_of,
    make_state,
    refusal,
    train_until,
    with_folder,
)
from support.training import OneProcess, loss_of, network


def names(*numbers):
    return [f"state0-{number:08}.ckpt" for number in numbers]


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "new" / "folder"


@pytest.fixture
def job(pools, folder):
    """It saves only a fresh start's first commit, and the last: so far, steps 1 and 3."""
    pool = with_folder(pools[TWO_RANKS], folder, seconds=1000)
    assert pool.run(train_until, 3) == [0, 0]
    assert sorted(os.listdir(folder)) == names(1, 2)
    return pool


def test_the_last_two_are_kept_and_no_foreign_file_is_touched(job, folder):
    foreign = ["notes.tmp", "state0-1.ckpt", "state0-00000001.ckpt.copy", "state1-00000001.ckpt"]
    for name in (*foreign, "state0-00000009.ckpt.tmp"):
        (folder / name).write_text("torn")
    assert job.run(train_until, 5) == [3, 3]
    assert sorted(os.listdir(folder)) == sorted([*foreign, *names(2, 3)])
    before = contents_of(folder)
    assert job.run(train_until, 5) == [5, 5]
    assert contents_of(folder) == before


def test_the_file_is_as_the_manual_says(job, folder):
    data = (folder / names(2)[0]).read_bytes()
    first, header, rest = data.split(b"\n", 2)
    assert first == b"perseus checkpoint 1"
    assert sum(json.loads(header)["sections"]) + 4 == len(rest)
    assert zlib.crc32(data[:-4]).to_bytes(4, "little") == data[-4:]


def test_any_cut_and_any_changed_bit_is_noticed(job, folder, tmp_path):
    data, dice, path = (folder / names(2)[0]).read_bytes(), random.Random(0), tmp_path / "copy"
    for place in (*range(120), *dice.sample(range(len(data)), 200), len(data) - 1):
        flipped = bytearray(data)
        flipped[place] ^= 1 << dice.randrange(8)
        for damaged in (data[:place], flipped, data + b"\0"):
            path.write_bytes(damaged)
            with pytest.raises(files.DamagedError):
                files.read(path)


@pytest.mark.parametrize("limit", [None, 5_000_001])
def test_pieces_of_any_length_are_written_in_order_or_the_cause_is_named(tmp_path, limit):
    dice, path = np.random.default_rng(0), tmp_path / "file"
    pieces = [dice.integers(0, 256, n, np.uint8) for n in (3, 0, 9_000_001, 4 << 20, 77)]
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit or before[0], before[1]))
    expectation = pytest.raises(OSError, match="too large") if limit else contextlib.nullcontext()
    try:
        with path.open("wb") as file, expectation:
            files.write(file.fileno(), {}, map(torch.from_numpy, pieces))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    expected = b"".join([b"perseus checkpoint 1\n{}\n", *pieces])
    expected += zlib.crc32(expected).to_bytes(4, "little")
    assert path.read_bytes() == expected[:limit]


class Trap:
    def __reduce__(self):
        return os._exit, (1,)


@pytest.mark.parametrize("how", ["empty", "cut", "overwritten", "format"])
def test_a_damaged_one_is_skipped_and_does_not_push_the_whole_one_out(job, folder, how):
    newest = folder / names(2)[0]
    data, trap = newest.read_bytes(), pickle.dumps(Trap())
    start = data.index(b"}\n") + 2 + 8
    overwritten = data[:start] + trap + data[start + len(trap) :]
    damaged = {"empty": b"", "cut": data[:-50], "overwritten": overwritten}
    newest.write_bytes({**damaged, "format": data.replace(b"1", b"3", 1)}[how])
    printed = job.printed_by(lambda: assert_starts(job, 1, until=4))
    assert printed.count(f"warning: skipping the checkpoint {newest} on host") == 1
    assert sorted(os.listdir(folder)) == names(1, 2, 3)
    assert_starts(job, 4, until=5)
    assert sorted(os.listdir(folder)) == names(3, 4)


def assert_starts(job, step, until):
    assert job.run(train_until, until) == [step] * job.size


def test_with_none_whole_training_starts_afresh(job, folder):
    for path in folder.iterdir():
        path.write_bytes(path.read_bytes()[:-1])
    assert "training starts afresh" in job.printed_by(assert_starts, job, 0, until=2)
    assert_starts(job, 2, until=2)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (
            {"width": 7},
            "'model.0.weight' is float32 of shape [6, 6] in it and float32 of shape [7,",
        ),
        ({"kind": torch.optim.SGD}, "'optimizer' is Adam in it and SGD in this program"),
        ({"epoch": 0}, "'epoch' is missing in it"),
    ],
)
def test_another_models_is_refused_and_left_alone(job, folder, changes, words):
    (folder / "state0-00000003.ckpt.tmp").touch()
    before = contents_of(folder)
    for message in job.run(refusal, functools.partial(make_state, **changes)):
        assert words in message and names(2)[0] in message
    assert contents_of(folder) == before
    assert_starts(job, 3, until=3)


def test_a_newer_format_is_refused_and_left_alone(job, folder):
    (folder / names(3)[0]).write_bytes(b"perseus checkpoint 2\nwho knows")
    before = contents_of(folder)
    assert all("format 2, from a newer Perseus" in each for each in job.run(refusal))
    assert contents_of(folder) == before


@pytest.mark.parametrize("path", ["file", "file/below"])
def test_a_folder_that_cannot_be_made(pools, tmp_path, path):
    (tmp_path / "file").touch()
    for message in with_folder(pools[TWO_RANKS], tmp_path / path).run(refusal):
        assert "PERSEUS_CHECKPOINT_DIR is of no use" in message and "Not a directory" in message


def test_a_full_disk_warns_once_and_loses_nothing(job, folder):
    def train_with_no_room():
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
        try:
            assert train_until(9) == 3
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    before = contents_of(folder)
    printed = with_folder(job, folder).printed_by(job.run, train_with_no_room)
    assert printed.count("warning: cannot write the checkpoint") == 1 and "too large" in printed
    assert contents_of(folder) == before
    assert_starts(job, 3, until=4)


ON_A_SMALL_DISK = """
import os, subprocess, perseus.torch.horovod as hvd
from support.restarts import train_until
folder = os.environ["PERSEUS_CHECKPOINT_DIR"]
hvd.init()
train_until(2)
subprocess.run(f"cat /dev/zero >{folder}/filler", shell=True)
starts = [train_until(4)]
os.remove(f"{folder}/filler")
starts += [train_until(5)]
subprocess.run(["mount", "-o", "remount,ro", folder], check=True)
print([*starts, train_until(6), train_until(6)])
"""


@pytest.mark.slow
def test_a_real_disk_that_is_full_and_then_read_only(tmp_path):
    if subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("a mount namespace needs root")
    mount = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=1m none "$0" && exec "$@"']
    command = [*mount, tmp_path, sys.executable, "-c", ON_A_SMALL_DISK]
    variables = {"PERSEUS_CHECKPOINT_DIR": str(tmp_path), "PYTHONPATH": str(TESTS)}
    output = Processes([command], **variables).succeed()
    assert "[2, 2, 5, 5]" in output
    assert "No space left on device" in output and "Read-only file system" in output


@pytest.mark.parametrize("others", ["", "/dev/null/unusable", "own"])
def test_only_the_last_host_has_the_folder(job, pools, folder, tmp_path, others):
    shape, variables = on_hosts(0, 0, 1)
    others = str(tmp_path) if others == "own" else others

    def go_on():
        own = {"PERSEUS_CHECKPOINT_DIR": str(folder) if hvd.rank() == 2 else others}
        hvd.shutdown()
        with environment({**variables, **own}):
            hvd.init()
        return train_until(5), train_until(5)

    pool = pools[shape].configure(**variables)
    pool.forget_job()
    assert pool.run(go_on) == [(3, 5)] * 3
    assert not list(tmp_path.glob("*.ckpt"))


def test_relative_paths_stay_where_they_were_through_a_reset(pools, tmp_path):
    paths = {"PERSEUS_CHECKPOINT_DIR": "a b/", "PERSEUS_METRICS_FILE": "m", "PERSEUS_TIMELINE": "t"}

    @hvd.elastic.run
    def move_and_reset(state):
        if not state.has_moved:
            os.chdir("elsewhere")
            state.has_moved = True
            state.on_hosts_updated(0, 2)
        state.commit()

    def run():
        before, state = os.getcwd(), hvd.elastic.ObjectState(has_moved=False)
        hvd.shutdown()
        os.chdir(tmp_path)
        try:
            with environment(paths):
                hvd.init()
                move_and_reset(state)
                move_and_reset(state)
        finally:
            hvd.shutdown()
            os.chdir(before)

    (tmp_path / "elsewhere").mkdir()
    pool = pools[ONE_RANK].configure()
    pool.forget_job()
    pool.run(run)
    assert sorted(os.listdir(tmp_path)) == ["a b", "elsewhere", "m", "t"]
    assert not os.listdir(tmp_path / "elsewhere")


def test_commits_go_on_while_the_disk_hangs_and_do_not_change_what_is_written(pools, folder):
    def run():
        may_write, write = threading.Event(), files.write

        @hvd.elastic.run
        def count(state):
            for _ in range(5):
                state.model.weight.data += 1
                state.commit()
            assert os.listdir(folder) in ([], [f"{names(1)[0]}.tmp"])
            may_write.set()
            assert wait_until((folder / names(1)[0]).exists, 30)
            raise KeyError("before any further commit")

        def make():
            as_a_new_program()
            return hvd.elastic.TorchState(torch.nn.Embedding.from_pretrained(torch.zeros(3, 3)))

        files.write = lambda *arguments: may_write.wait(30) and write(*arguments)
        try:
            with pytest.raises(KeyError):
                count(make())
        finally:
            files.write = write
        return hvd.elastic.run(lambda state: state.model.weight.unique().tolist())(make())

    assert with_folder(pools[ONE_RANK], folder).run(run) == [[1]]


@pytest.mark.oldest
def test_a_checkpoint_of_format_1_opens(pools, folder):
    """`train_until(3)` has written it on two ranks, with PERSEUS_ACCUMULATE_N_STEPS=2."""

    def go_on():
        as_a_new_program()
        state = make_state()
        hvd.elastic.run(lambda _: None)(state)
        state.optimizer.zero_grad()
        (0 * state.model(torch.ones(6)).sum()).backward()
        state.optimizer.step()
        return state.step, state.model.state_dict()

    def reference():
        model = network()
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        for window in ([0, 1], [2]):
            optimizer.zero_grad()
            sum(OneProcess().mean(loss_of(model, step)) / 2 for step in window).backward()
            optimizer.step()
        return 3, model.state_dict()

    shutil.copytree(TESTS / "stored/checkpoint-1", folder)
    expected = pools[TWO_RANKS].configure().run(reference)[0]
    pool = with_folder(pools[THREE_RANKS], folder, PERSEUS_ACCUMULATE_N_STEPS="2")
    torch.testing.assert_close(pool.run(go_on), [expected] * 3)
