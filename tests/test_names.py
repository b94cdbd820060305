"""Whether a name may be used again depends on the program's calls, and never on their timing."""

import time

import pytest
import torch

import perseus.torch.horovod as hvd
from support.pool import on_every_rank

# The pauses of rank 0 and of the others, before the first use and before the second.
DELAYS = [((0, 0), (0, 0)), ((0, 0.06), (0.02, 0.0012)), ((0.02, 0), (0, 0.06))]

# Each result has only `x`'s value in it, if that is the same on all ranks.
STARTS = {
    "allreduce": hvd.allreduce_async,
    "allgather": hvd.allgather_async,
    "broadcast": lambda x, **options: hvd.broadcast_async(x, 0, **options),
    "group": lambda x, **options: hvd.grouped_allreduce_async([x, x], **options),
}


@pytest.fixture
def job(job_on_each_transport):
    return job_on_each_transport


def start(kind, value, name="loss", **options):
    return STARTS[kind](torch.full((2,), float(value)), name=name, **options)


def values_of(handle):
    result = hvd.synchronize(handle)
    return set((result if torch.is_tensor(result) else torch.cat(list(result))).tolist())


def with_each_delay(kind, **options):
    """Yields the handle of a name's first use, when it is time for the second."""
    for delays in DELAYS:
        before, between = delays[hvd.rank() > 0]
        time.sleep(before)
        first = start(kind, 3, **options)
        time.sleep(between)
        yield first


def use_twice_in_a_row(kind, **options):
    for first in with_each_delay(kind, **options):
        with pytest.raises(ValueError, match=r"'loss'.*in flight"):
            start(kind, 6, **options)
        assert values_of(first) == {3}
        assert values_of(start(kind, 9, **options)) == {9}


def use_in_turn(kind, **options):
    for first in with_each_delay(kind, **options):
        handles = [first]
        for value in (6, 9, 12):
            handles += [start(kind, -value, "other", **options), start(kind, value, **options)]
        found = [values_of(handle) for handle in reversed(handles)]
        assert found == [{12}, {-12}, {9}, {-9}, {6}, {-6}, {3}]


@pytest.mark.parametrize("kind", STARTS)
@pytest.mark.parametrize("use", [use_twice_in_a_row, use_in_turn])
def test_all_ranks_raise_or_none(job, use, kind):
    def run():
        use(kind)
        subset = hvd.add_process_set([0, 2])
        if subset.included():
            use(kind, process_set=subset)
        hvd.remove_process_set(subset)

    job.run(run)


@on_every_rank
def test_any_wait_frees_the_name():
    earlier = start("allreduce", 0, "other")
    for first in with_each_delay("allreduce"):
        hvd.synchronize(earlier)
        earlier = start("allreduce", 6)
        assert values_of(first) == {3}
    assert values_of(earlier) == {6}


@on_every_rank
def test_only_a_poll_of_the_operation_itself_frees_the_name():
    other, first = start("allreduce", 0, "other"), start("allreduce", 3)
    while not hvd.poll(other):
        time.sleep(0.001)
    with pytest.raises(ValueError, match="'loss'"):
        start("allreduce", 6)
    while not hvd.poll(first):
        time.sleep(0.001)
    assert values_of(start("allreduce", 9)) == {9}


@on_every_rank
def test_a_call_that_one_rank_refuses_frees_the_name_there_too():
    first = start("allreduce", 3)
    with pytest.raises(TypeError if hvd.rank() == 1 else hvd.MismatchError):
        hvd.allreduce(None if hvd.rank() == 1 else torch.ones(2), name="other")
    assert [values_of(each) for each in (start("allreduce", 6), first)] == [{6}, {3}]
