import contextlib
import os
import pickle
import random
import time

import numpy as np
import pytest
import torch

import perseus.torch.horovod as hvd
from support.jobs import MPI_HOSTS, MPI_RANKS, TCP_HOSTS, THREE_RANKS
from support.pool import environment, on_every_rank
from support.processes import wait_until
from support.reference import all_values, assert_rounded, values
from support.training import loss_of, network, sgd


@pytest.fixture
def job(job_on_each_transport):
    return job_on_each_transport


@contextlib.contextmanager
def added(*ranks_of_sets):
    sets = [hvd.add_process_set(ranks) for ranks in ranks_of_sets]
    yield sets
    assert all(map(hvd.remove_process_set, sets))


def start_every_collective(process_set, seed):
    """Functions that start one each, and return its handle and its result by NumPy."""
    size, index, root = process_set.size(), process_set.rank(), process_set.ranks[-1]
    shape = (size, 20_001 if seed % 2 else 2)
    own, everyone = values(hvd.rank(), shape, seed=seed), all_values(hvd.size(), shape, seed=seed)
    members, how = everyone[process_set.ranks], {"name": "x", "process_set": process_set}
    return [
        lambda: (hvd.allreduce_async(own, **how), members.mean(0)),
        lambda: (hvd.allgather_async(own, **how), np.concatenate(members)),
        lambda: (hvd.broadcast_async(own, root, **how), everyone[root]),
        lambda: (hvd.alltoall_async(own, **how), members[:, index]),
        lambda: (hvd.reducescatter_async(own, **how), members.mean(0)[index : index + 1]),
        lambda: (hvd.grouped_allgather_async([own], process_set=process_set), np.vstack(members)),
    ]


@on_every_rank
def test_overlapping_sets_use_one_name_at_once_in_each_ranks_own_order():
    own_dice = random.Random(hvd.rank())
    with added([0, 1], [hvd.size() - 1, 0], range(1, hvd.size()), [2]) as sets:
        for seed in range(2):
            own = [each for each in (*sets, hvd.global_process_set) if each.included()]
            starts = [s for each in own for s in start_every_collective(each, seed)]
            for handle, expected in [start() for start in own_dice.sample(starts, len(starts))]:
                result = hvd.synchronize(handle)
                assert_rounded(result[0] if isinstance(result, tuple) else result, expected)


@on_every_rank
def test_members_do_not_wait_for_the_others_or_put_them_out_of_step():
    with added([1, 2]) as [pair]:
        if pair.included():
            own = torch.full((2,), float(hvd.rank()), requires_grad=True)
            hvd.allgather(own, process_set=pair).backward(torch.arange(4.0))
            assert own.grad.tolist() == [[0, 1], [2, 3]][pair.rank()]
            assert hvd.broadcast_object(hvd.rank(), 2, process_set=pair) == 2
            hvd.barrier(pair)
        assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == hvd.size()


@on_every_rank
def test_errors_in_a_set_name_ranks_of_the_job():
    with added([1, 2]) as [pair]:
        if pair.included():
            with pytest.raises(hvd.MismatchError, match=r"rank 1: .*\[1\].*\n.*rank 2: .*\[2\]"):
                hvd.allreduce(torch.ones(hvd.rank()), process_set=pair)
            with pytest.raises(ValueError, match=r"root_rank is 0; it must be one of \[1, 2\]"):
                hvd.broadcast(torch.ones(1), 0, process_set=pair)
        else:
            with pytest.raises(ValueError, match=f"rank {hvd.rank()} is not in"):
                hvd.allreduce(torch.ones(1), process_set=pair)
    with pytest.raises(ValueError, match="has been removed"):
        hvd.barrier(pair)
    with pytest.raises(hvd.MismatchError, match=r"to add \[0\].* rank 0 .*to add \[1\].* rank 1"):
        hvd.add_process_set([hvd.rank()])


@on_every_rank
def test_removing_a_set_completes_what_all_have_started_and_fails_the_rest():
    with added([0, 2]) as [pair]:
        if pair.included():
            agreed = hvd.allreduce_async(torch.ones(500_000), op=hvd.Sum, process_set=pair)
        if hvd.rank() == 0:
            lonely = hvd.allreduce_async(torch.ones(1), process_set=pair)
    if hvd.rank() in (0, 2):
        assert (hvd.synchronize(agreed) == 2).all()
    if hvd.rank() == 0:
        with pytest.raises(hvd.MismatchError, match="was removed"):
            hvd.synchronize(lonely)


@on_every_rank
def test_sets_come_and_go_and_leak_no_files():
    def use_a_set():
        with added([0, hvd.size() - 1]) as [pair]:
            assert pickle.loads(pickle.dumps(pair)).size() == 2
            assert not pair.included() or hvd.allreduce(torch.ones(1), process_set=pair) == 1

    hvd.alltoall(torch.zeros(hvd.size(), 150_000))  # opens every stream to another host
    use_a_set()
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(3):
        use_a_set()
    # A GPU's communicators are destroyed in the background.
    assert wait_until(lambda: len(os.listdir("/proc/self/fd")) <= before, 10)


@on_every_rank
def test_each_set_trains_its_own_model_at_its_own_pace():
    with added([0, 2], [1, *range(3, hvd.size())]) as sets:
        [own] = [each for each in sets if each.included()]
        model, alone = network(), network()
        optimizer, plain = hvd.DistributedOptimizer(sgd(model), process_set=own), sgd(alone)
        for step in range(2 + sets.index(own)):
            optimizer.zero_grad()
            plain.zero_grad()
            loss_of(model, step)(hvd.rank()).backward()
            (sum(map(loss_of(alone, step), own.ranks)) / own.size()).backward()
            optimizer.step()
            plain.step()
        torch.testing.assert_close(model.state_dict(), alone.state_dict())


def ranks_in(process_set=hvd.global_process_set, as_rank=None):
    own = torch.tensor([hvd.rank() if as_rank is None else as_rank])
    return hvd.allgather(own, process_set=process_set).tolist()


def restarted(pool, body):
    def restart():
        rank = hvd.rank()
        hvd.shutdown()
        return body(rank)

    results = pool.configure().run(restart)
    pool.forget_job()
    return results


def test_static_sets_need_no_dynamic_ones(pools):
    def body(_):
        sets = [hvd.ProcessSet([2, 0]), hvd.ProcessSet([1])]
        with environment({"HOROVOD_DYNAMIC_PROCESS_SETS": "0"}):
            hvd.init(process_sets=sets)
        with pytest.raises(ValueError, match="HOROVOD_DYNAMIC_PROCESS_SETS is 0"):
            hvd.add_process_set([0])
        return [(each.process_set_id, ranks_in(each)) for each in sets if each.included()]

    assert restarted(pools[THREE_RANKS], body) == [[(1, [0, 2])], [(2, [1])], [(1, [0, 2])]]


def test_sets_from_a_communicator_that_was_split(pools):
    def body(rank):
        from mpi4py import MPI

        half = hvd.ProcessSet(MPI.COMM_WORLD.Split(rank % 2, -rank))
        hvd.init(process_sets=[half])
        return half.ranks, ranks_in(half)

    assert restarted(pools[MPI_RANKS], body) == [([0, 2],) * 2, ([1, 3],) * 2] * 2


@pytest.mark.parametrize("shape", [MPI_RANKS, MPI_HOSTS], ids=["one host", "hosts"])
def test_a_job_on_each_half_of_a_communicator(pools, shape):
    def body(rank):
        from mpi4py import MPI

        hvd.init(comm=MPI.COMM_WORLD.Split(rank % 2, -rank))
        return ranks_in(as_rank=rank)

    size = len(shape.host_of_rank)
    halves = [list(range(size))[parity::2][::-1] for parity in (0, 1)]
    assert restarted(pools[shape], body) == [halves[rank % 2] for rank in range(size)]


@pytest.mark.parametrize("shape", [THREE_RANKS, MPI_RANKS, TCP_HOSTS], ids=["run", "mpi", "hosts"])
def test_a_job_of_some_of_the_launched_ranks(pools, shape):
    def body(rank):
        if rank in (1, 2):
            hvd.init(comm=[2, 1])
            return hvd.rank(), ranks_in(as_rank=rank)

    assert restarted(pools[shape], body)[:3] == [None, (1, [2, 1]), (0, [2, 1])]


def weight_and_optimizer(process_set, clips):
    """Once a program has been seen to clip, its backward pass waits with no timeout."""
    weight = torch.zeros(1, requires_grad=True)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1), process_set=process_set)
    weight.sum().backward()
    if clips:
        weight.grad.clamp_(0, 1)
    optimizer.step()
    optimizer.zero_grad()
    return weight, optimizer


def test_a_set_that_is_stuck_is_freed_while_other_ranks_are_busy(pools):
    def work():
        with added([0, 1], [2]) as [pair, single]:
            done = hvd.allreduce_async(torch.ones(1), name="done") if hvd.rank() == 2 else None
            if done:
                while not hvd.poll(done):
                    hvd.allreduce(torch.ones(1), process_set=single)
                return
            weight, _optimizer = weight_and_optimizer(pair, clips=True)
            if hvd.rank() == 0:
                weight.sum().backward()
            hvd.barrier(pair)
            with pytest.raises(hvd.MismatchError, match="never submitted it"):
                hvd.allreduce(torch.ones(1), name=str(hvd.rank()), process_set=pair)
            hvd.allreduce(torch.ones(1), name="done")

    pools[THREE_RANKS].configure(GLOO_TIMEOUT_SECONDS="2").run(work)


def test_a_backward_pass_that_gives_way_leaves_that_of_another_set_waiting(pools):
    def work():
        with added([0, 1], [2, 3]) as sets:
            weight, optimizer = weight_and_optimizer(sets[hvd.rank() // 2], clips=hvd.rank() >= 2)
            hvd.barrier()
            time.sleep(2.5 * (hvd.rank() % 2))
            (weight * hvd.rank()).sum().backward()
            found = weight.grad.item()
            optimizer.step()
        return found

    assert pools[MPI_RANKS].configure(GLOO_TIMEOUT_SECONDS="2").run(work)[2:] == [2.5, 2.5]
