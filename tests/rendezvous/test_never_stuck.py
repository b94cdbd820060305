"""Starts that go wrong end at once, with the cause."""

import contextlib
import itertools
import os
import re
import resource
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import perseus.torch.horovod as hvd
from perseus.errors import HorovodInternalError, StartError
from perseus.rendezvous import detection, for_torch, torch_store
from perseus.runtime import current
from perseus.torch.ddp import launching
from perseus.transport import between_hosts
from support import counting_program, launchers, warm
from support.counting_program import lines, printed
from support.jobs import MPI_HOSTS, TCP_HOSTS, THREE_RANKS
from support.processes import Processes, wait_until


@pytest.mark.oldest
def test_a_restart_whose_count_differs_between_nodes():
    """The agent's store has the keys of an attempt that ran, and of one that only rank 1 began."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}

    def attempt(*counts):
        program = [warm.python(), counting_program.__file__, "hvd"]
        commands = [
            ["env", f"RANK={rank}", f"TORCHELASTIC_RESTART_COUNT={count}", *program]
            for rank, count in enumerate(counts)
            if count is not None
        ]
        return Processes(commands, **job, TORCHELASTIC_USE_AGENT_STORE="True")

    assert printed(attempt(0, 0).succeed()) == lines("hvd", [0, 1])
    signature = f"perseus/{store.get('perseus/call/all').decode()}/1"
    nonce = store.get(signature)
    begun = attempt(None, 0)
    assert wait_until(lambda: store.get(signature) != nonce, 60)
    begun.stop()
    assert printed(attempt(0, 1).succeed(60)) == lines("hvd", [0, 1])


@pytest.mark.oldest
def test_no_call_of_a_store_allocates_without_the_gil():
    """Python's allocator for debugging aborts on that."""
    commands = launchers.by_hand(2, [sys.executable, counting_program.__file__, "hvd"])
    assert printed(Processes(commands, PYTHONMALLOC="debug").succeed()) == lines("hvd", [0, 1])


def test_torchrun_restarts_two_nodes(tmp_path):
    """One agent restarts for a failure, which it counts, and the other because that one is back."""
    script = f"""
import os, pathlib, time, torch, perseus.torch.horovod as hvd
hvd.init()
mark = pathlib.Path({str(tmp_path / "failed")!r})
if hvd.broadcast_object(not mark.exists()):
    mark.touch()
    hvd.rank() and os._exit(1)
    time.sleep(60)
total = hvd.allreduce(torch.ones(1), op=hvd.Sum).item()
print("restarts", os.environ["TORCHELASTIC_RESTART_COUNT"], "total", total)
"""
    options = ["--nnodes=2", "--max-restarts=2", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
    options += [f"--rdzv-endpoint=127.0.0.1:{launchers.free_port()}", "--no-python"]
    agent = [warm.python(), "-m", "torch.distributed.run", *options, warm.python(), "-c", script]
    output = Processes([agent, agent]).succeed()
    assert "restarts 0 total 2.0" in output and "restarts 1 total 2.0" in output


def test_a_line_says_where_rank_0_is_awaited(monkeypatch, caplog):
    monkeypatch.setattr(torch_store, "SECONDS_BEFORE_A_NOTICE", 0.05)
    monkeypatch.setattr(torch_store, "START_TIMEOUT_SECONDS", 0.5)
    with between_hosts.hold_port() as held, pytest.raises(StartError, match="cannot use the store"):
        port = held.getsockname()[1]
        torch_store.through_master({}, "127.0.0.1", port, 1, 2, None)
    assert caplog.text.count(f"waiting for the store at 127.0.0.1:{port}") == 1


@contextlib.contextmanager
def _limited(kind, limit):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@contextlib.contextmanager
def room_for_descriptors(count):
    top, held = max(map(int, os.listdir("/proc/self/fd"))), [-1]
    with contextlib.ExitStack() as cleanup:
        while held[-1] < top:  # the limit is on the highest number, so the gaps are filled
            held.append(os.open(os.devnull, os.O_RDONLY))
            cleanup.callback(os.close, held[-1])
        cleanup.enter_context(_limited(resource.RLIMIT_NOFILE, held[-1] + 1 + count))
        yield


def room_for_memory(count):
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    return _limited(resource.RLIMIT_AS, used + ((2 + 3 * count) << 20))


def _start_with_ever_more_room(culprit, room):
    """Returns the errors before the start that succeeds, and the longest wait for one."""
    is_culprit, errors, longest, count = hvd.rank() == culprit, [], 0, 0
    hvd.allreduce(torch.ones(1))  # streams connect at first use
    descriptors, threads = len(os.listdir("/proc/self/fd")), threading.active_count()
    hvd.barrier()  # or another rank's shutdown would close streams before they are counted
    hvd.shutdown()
    while not hvd.is_initialized():
        started = time.monotonic()
        try:
            with room(count) if is_culprit else contextlib.nullcontext():
                hvd.init()
        except (StartError, HorovodInternalError) as error:  # the second from its first collective
            hvd.shutdown()
            errors.append((str(error), error.failure.rank))
            longest = max(longest, time.monotonic() - started)
        count += 1 + count // 5
    assert hvd.allreduce(torch.ones(1), op=hvd.Sum).item() == hvd.size()
    assert len(os.listdir("/proc/self/fd")) <= descriptors + 8
    assert wait_until(lambda: threading.active_count() <= threads, 10), threading.enumerate()
    return errors, longest


@pytest.mark.parametrize("stack_kib", [8192, 65536])
def test_a_thread_with_room_for_its_stack_alone_is_an_error(stack_kib):
    script = f"""
import resource
from perseus.transport import resources
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + ({stack_kib} + 12) * 1024, -1))
try:
    resources.start_thread("idle", int)
except OSError as error:
    print(resources.explain(error))
"""
    command = ["sh", "-c", f'ulimit -s {stack_kib}; exec "$@"', "sh", sys.executable, "-c", script]
    assert "out of memory" in Processes([command]).succeed(30)


def _open_stores_with_ever_more_room(culprit):
    rendezvous, errors, before = launching._InJob(current.job()), [], dict(os.environ)
    is_culprit = hvd.rank() == culprit
    for count in itertools.count():
        try:
            with room_for_descriptors(count) if is_culprit else contextlib.nullcontext():
                store = for_torch.open_store(rendezvous, {}, hvd.rank())
            break
        except StartError as error:
            errors.append(str(error))
    hvd.barrier()
    del store
    os.environ.clear()
    os.environ.update(before)
    detection.exported.clear()
    return errors


@pytest.mark.parametrize("culprit", [0, 2])
def test_a_rank_that_runs_short_in_init_process_group_is_named(pools, culprit):
    by_rank = pools[TCP_HOSTS].configure().run(_open_stores_with_ever_more_room, culprit)
    assert by_rank[0] and all(each == by_rank[0] for each in by_rank)
    assert all(re.match(rf"rank {culprit} .*: out of file descriptors", x) for x in by_rank[0])


@pytest.mark.parametrize("culprit", [0, pytest.param(1, marks=pytest.mark.slow), 2])
@pytest.mark.parametrize(
    "shape",
    [THREE_RANKS, TCP_HOSTS, pytest.param(MPI_HOSTS, marks=pytest.mark.slow)],
    ids=["one host", "TCP", "MPI"],
)
@pytest.mark.parametrize(
    ("room", "cause"),
    [(room_for_descriptors, "out of file descriptors"), (room_for_memory, "out of memory")],
    ids=["descriptors", "memory"],
)
def test_a_rank_that_runs_short_is_named_at_once(pools, shape, culprit, room, cause):
    pool = pools[shape].configure()
    by_rank, waits = zip(*pool.run(_start_with_ever_more_room, culprit, room))
    if shape == MPI_HOSTS:  # a rank whose job has failed aborts MPI at its exit
        pool.kill()
    assert by_rank[0] and all(each == by_rank[0] for each in by_rank) and max(waits) < 30
    for text, rank in by_rank[0]:
        assert re.match(rf"rank {culprit} on host \S+( failed)?: {cause}", text) and rank == culprit
