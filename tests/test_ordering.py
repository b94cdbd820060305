"""Negotiation, fusion and lanes: many operations in flight, submitted in any order."""

import gc
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import perseus.torch.horovod as hvd
from support.pool import on_every_rank
from support.processes import wait_until
from support.reference import FLOATS, all_values, assert_rounded, values


def random_operation(seed):
    """Returns what starts it on this rank, and the expected result."""
    dice = random.Random(seed)
    dtype = dice.choice([*FLOATS, torch.float32, torch.int32, torch.int64])
    shape = (int(2 ** dice.uniform(-1, 17)),)
    own, everyone = (
        values(hvd.rank(), shape, dtype, seed),
        all_values(hvd.size(), shape, dtype, seed),
    )
    name, root = f"operation {seed}", dice.randrange(hvd.size())
    return dice.choice(
        [
            (lambda: hvd.allreduce_async(own, name=name, op=hvd.Sum), everyone.sum(0)),
            (lambda: hvd.allreduce_async_(own, name=name, op=hvd.Sum), everyone.sum(0)),
            (lambda: hvd.allreduce_async_(own, name=name, op=hvd.Max), everyone.max(0)),
            (lambda: hvd.broadcast_async_(own, root, name), everyone[root]),
            (lambda: hvd.allgather_async(own, name), everyone.flatten()),
        ]
    )


@pytest.mark.parametrize("seed", range(4))
@on_every_rank
def test_random_operations_in_each_ranks_own_order(seed):
    operations = [random_operation(1000 * seed + index) for index in range(80)]
    dice = random.Random(f"{seed} {hvd.rank()}")
    dice.shuffle(operations)
    started = []
    for start, expected in operations:
        started.append((start(), expected))
        if dice.random() < 0.1:
            time.sleep(dice.uniform(0, 0.004))
    dice.shuffle(started)
    for handle, expected in started:
        assert_rounded(hvd.synchronize(handle), expected)


@on_every_rank
def test_thousands_in_flight():
    indices = range(3000)[:: -1 if hvd.rank() % 2 else 1]
    handles = {
        i: hvd.allreduce_async(torch.tensor([i, hvd.rank()]), name=str(i), op=hvd.Sum)
        for i in indices
    }
    for i, handle in handles.items():
        assert hvd.synchronize(handle).tolist() == [i * hvd.size(), sum(range(hvd.size()))]


@on_every_rank
def test_a_name_may_be_reused_with_another_shape():
    for count in [3, 3, 50_000, 0, 3]:
        result = hvd.allreduce(values(hvd.rank(), (count,)), name="metric")
        assert_rounded(result, all_values(hvd.size(), (count,)).mean(0))


@on_every_rank
def test_threads_may_call_at_once():
    device = torch.empty(0).device  # the default is each thread's own

    def reduce(thread):
        for step in range(25):
            own = torch.full((thread * 9000 + 1,), float(step + hvd.rank()), device=device)
            result = hvd.allreduce(own, name=f"thread {thread}")
            assert_rounded(result, np.full(len(own), step + (hvd.size() - 1) / 2))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(reduce, range(4)))


@on_every_rank
def test_poll_is_true_only_once_all_have_submitted():
    own = torch.ones(100_000)
    if hvd.rank() > 0:
        handle = hvd.allreduce_async_(own, name="late", op=hvd.Sum)
        time.sleep(0.02)
        assert not hvd.poll(handle)
    hvd.barrier()
    if hvd.rank() == 0:
        handle = hvd.allreduce_async_(own, name="late", op=hvd.Sum)
    assert wait_until(lambda: hvd.poll(handle), 30)
    assert own.unique().tolist() == [hvd.size()]


@on_every_rank
def test_a_dropped_handle_keeps_its_tensor_alive():
    shape = (200_000,)
    if hvd.rank() > 0:
        hvd.allreduce_async_(values(hvd.rank(), shape), name="dropped")
        gc.collect()
        reuses_the_memory = [torch.full(shape, np.nan) for _ in range(4)]
    hvd.barrier()
    if hvd.rank() == 0:
        result = hvd.allreduce(values(0, shape), name="dropped")
        assert_rounded(result, all_values(hvd.size(), shape).mean(0))
    hvd.barrier()
    assert hvd.rank() == 0 or all(each.isnan().all() for each in reuses_the_memory)


@on_every_rank
def test_a_tensor_under_two_names_as_with_tied_weights():
    for count in (100, 400_000):
        own = torch.full((count,), float(hvd.rank()))
        for handle in [hvd.allreduce_async_(own, name=name) for name in "abc"]:
            hvd.synchronize(handle)
        assert_rounded(own, np.full(count, (hvd.size() - 1) / 2))


def test_barrier_waits_for_the_last_rank(job):
    def arrive_and_leave():
        time.sleep(0.1 * (hvd.rank() == hvd.size() - 1))
        arrived = time.monotonic()
        hvd.barrier()
        return arrived, time.monotonic()

    arrivals, departures = zip(*job.run(arrive_and_leave))
    assert max(arrivals) <= min(departures)
