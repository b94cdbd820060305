"""Starting, ending and starting again, and what a rank costs meanwhile."""

import ctypes
import multiprocessing
import os
import threading
import time
from pathlib import Path

import pytest
import torch

import perseus.torch.horovod as hvd
from perseus.errors import ShutdownError
from perseus.transport import nccl
from support.jobs import MPI_HOSTS, TCP_HOSTS, TWO_RANKS
from support.pool import on_every_rank


def place():
    return hvd.rank(), hvd.local_rank(), hvd.local_size(), hvd.cross_rank(), hvd.cross_size()


@pytest.mark.parametrize(
    ("shape", "places"),
    [
        (TWO_RANKS, [(0, 0, 2, 0, 1), (1, 1, 2, 0, 1)]),
        (TCP_HOSTS, [(0, 0, 2, 0, 3), (1, 0, 1, 1, 3), (2, 1, 2, 0, 1), (3, 0, 1, 2, 3)]),
        (
            MPI_HOSTS,
            [(0, 0, 2, 0, 2), (1, 1, 2, 0, 2), (2, 0, 3, 1, 2), (3, 1, 3, 1, 2), (4, 2, 3, 0, 1)],
        ),
    ],
    ids=["one host", "interleaved hosts", "uneven hosts"],
)
def test_local_and_cross_ranks(pools, shape, places):
    assert pools[shape].configure().run(place) == places


def test_calls_before_init_raise_value_error():
    assert not hvd.is_initialized()
    for call in (hvd.rank, hvd.size, hvd.local_rank, hvd.barrier):
        with pytest.raises(ValueError, match=r"hvd.init\(\)"):
            call()
    hvd.shutdown()


@on_every_rank
def test_init_twice_and_no_default_process_group():
    before = place()
    hvd.init()
    assert place() == before
    assert not torch.distributed.is_initialized()


def test_restarts_leak_nothing(job):
    def restart():
        variables, had_connected = dict(os.environ), nccl.has_connected
        counts, environments = [], []
        for _ in range(4):
            hvd.shutdown()
            assert not hvd.is_initialized()
            hvd.init()
            assert hvd.allreduce(torch.ones(99_999), op=hvd.Sum)[-1] == hvd.size()
            maps = Path("/proc/self/maps").read_text().count("memfd:perseus")
            counts.append([len(os.listdir(f"/proc/self/{x}")) for x in ("fd", "task")] + [maps])
            environments.append(dict(os.environ))
            hvd.barrier()  # another rank's shutdown would end a thread here
        assert all(last <= first for first, last in zip(counts[0], counts[-1])), counts
        # A process's first use of NCCL may set this, for good.
        is_first_use = nccl.has_connected and not had_connected
        once = {"NCCL_LAUNCH_ORDER_IMPLICIT": "1"} if is_first_use else {}
        assert environments in ([variables] * 4, [{**variables, **once}] * 4)

    job.forget_job()
    job.run(restart)


def test_shutdown_finishes_what_all_have_started_and_fails_the_rest(job):
    def leave_early():
        last, tensor = hvd.size() - 1, torch.ones(500_000)
        handle = hvd.allreduce_async_(tensor, op=hvd.Sum)
        hvd.barrier()
        if hvd.rank() != last:
            with pytest.raises(ShutdownError, match=f"rank {last} .*has shut down"):
                hvd.allreduce(tensor)
        hvd.shutdown()
        assert hvd.synchronize(handle).unique().tolist() == [last + 1]

    job.forget_job()
    job.run(leave_early)


def in_a_forked_child(pipe):
    with pytest.raises(ValueError, match="forked") as error:
        hvd.allreduce(torch.ones(1))
    hvd.shutdown()
    pipe.send((hvd.rank(), error.type))


def test_a_forked_child_knows_its_rank_and_does_no_harm(pools):
    def fork():
        ours, theirs = multiprocessing.Pipe()
        child = multiprocessing.get_context("fork").Process(target=in_a_forked_child, args=[theirs])
        child.start()
        child.join(30)
        assert ours.poll() and ours.recv() == (hvd.rank(), ValueError)
        assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == 2

    pools[TWO_RANKS].configure().run(fork)


def test_other_threads_run_while_one_waits(pools):
    def wait_for_a_thread():
        if hvd.rank() == 0:
            threading.Timer(0.05, hvd.allreduce, [torch.ones(1)], {"name": "go"}).start()
        else:
            hvd.allreduce(torch.ones(1), name="go")
        return hvd.allreduce(torch.ones(1), name="after", op=hvd.Sum).item()

    assert pools[TWO_RANKS].configure().run(wait_for_a_thread) == [2, 2]


def test_a_rank_that_is_busy_for_longer_than_the_timeout_is_waited_for(pools):
    def hold_the_interpreter():
        if hvd.rank() == 1:
            ctypes.PyDLL(None).sleep(3)
        started = time.monotonic()
        assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == hvd.size()
        return time.monotonic() - started

    assert max(pools[TCP_HOSTS].configure(GLOO_TIMEOUT_SECONDS="2").run(hold_the_interpreter)) > 2
