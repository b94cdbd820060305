import copy
import math

import numpy as np
import pytest
import torch

import perseus.torch.horovod as hvd
from perseus.runtime import current
from perseus.torch import cuda
from support.jobs import THREE_RANKS
from support.pool import on_every_rank
from support.reference import FLOATS, all_values, assert_rounded, values, widened
from support.training import loss_of, network


def adasum(arrays):
    """By the definition, from the top of the tree down."""
    if len(arrays) == 1:
        return arrays[0]
    half = 2 ** math.ceil(math.log2(len(arrays)) - 1)
    a, b = adasum(arrays[:half]), adasum(arrays[half:])
    return sum(x * (1 - np.vdot(a, b) / (2 * np.vdot(x, x) or 1)) for x in (a, b))


def combined(everyone):
    """On GPUs with NCCL, a host's ranks are averaged first."""
    if cuda.device_of(torch.ones(1)) is None or not hvd.nccl_built():
        return adasum(everyone)
    hosts = np.array(current.job().placement.host_of_rank)
    return adasum([everyone[hosts == host].mean(0) for host in np.unique(hosts)])


@on_every_rank
def test_every_type_and_length():
    for dtype, shape in [*((dtype, (5, 3)) for dtype in FLOATS), (torch.float32, (300_001,))]:
        result = hvd.allreduce(values(hvd.rank(), shape, dtype), op=hvd.Adasum)
        assert_rounded(result, combined(all_values(hvd.size(), shape, dtype)))


@on_every_rank
def test_tensors_in_flight_together_are_combined_each_by_itself():
    lengths = [1, 0, 2, 40, 7]
    own = [values(hvd.rank(), (n,), seed=n) for n in lengths]
    handles = [hvd.allreduce_async(each, op=hvd.Adasum, postscale_factor=3) for each in own]
    for n, handle, member in zip(lengths, handles, hvd.grouped_allreduce(own, op=hvd.Adasum)):
        expected = combined(all_values(hvd.size(), (n,), seed=n))
        assert_rounded(hvd.synchronize(handle), 3 * expected)
        assert_rounded(member, expected)


def test_equal_vectors_are_averaged_and_orthogonal_ones_summed(pools):
    def reduce():
        inputs = torch.ones(3), torch.eye(3)[hvd.rank()], torch.ones(3) * (hvd.rank() == 1)
        return [hvd.allreduce(each, op=hvd.Adasum).tolist() for each in inputs]

    assert pools[THREE_RANKS].configure().run(reduce) == [[[1, 1, 1]] * 3] * 3


def test_in_a_process_set(pools):
    def reduce():
        pair = hvd.add_process_set([0, 2])
        if pair.included():
            result = hvd.allreduce(values(hvd.rank(), (9,)), op=hvd.Adasum, process_set=pair)
            assert_rounded(result, adasum(all_values(3, (9,))[::2]))
        hvd.remove_process_set(pair)

    pools[THREE_RANKS].configure().run(reduce)


def train_beside_one_process(scaler=None):
    """With a scaler, rank 1 overflows in the second step, and so has no change to give."""

    def adam(model):
        return torch.optim.Adam(model.parameters(), lr=0.01)

    model, replicas = network(), [network() for _ in range(hvd.size())]
    optimizer = hvd.DistributedOptimizer(adam(model), model.named_parameters(), op=hvd.Adasum)
    plain = list(map(adam, replicas))
    for step in range(3):
        before = copy.deepcopy(model.state_dict())
        overflows = [scaler and (step, rank) == (1, 1) for rank in range(hvd.size())]
        for rank, replica in enumerate(replicas):
            replica.load_state_dict(before)
            replica.zero_grad()
            loss_of(replica, step)(rank).backward()
            if not overflows[rank]:
                plain[rank].step()
        optimizer.zero_grad()
        loss = loss_of(model, step)(hvd.rank()) * (math.inf if overflows[hvd.rank()] else 1)
        if scaler:
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        else:
            loss.backward()
            optimizer.step()
        for name, old in before.items():
            changes = np.stack([widened(each.state_dict()[name] - old) for each in replicas])
            assert_rounded(model.state_dict()[name], widened(old) + combined(changes))


def test_the_optimizer_combines_each_ranks_own_step(job):
    job.run(train_beside_one_process)


if hasattr(torch.amp, "GradScaler"):

    def test_an_overflow_on_one_rank_hangs_no_other(pools):
        job = pools[THREE_RANKS].configure()
        job.run(lambda: train_beside_one_process(torch.amp.GradScaler("cpu")))


def test_the_nan_check_stops_the_step_on_all_ranks(pools):
    def step():
        model = network()
        plain = torch.optim.SGD(model.parameters(), lr=0.1)
        optimizer = hvd.DistributedOptimizer(plain, model.named_parameters(), op=hvd.Adasum)
        (loss_of(model, 0)(0) * (math.nan if hvd.rank() == 2 else 1)).backward()
        with pytest.raises(hvd.NonFiniteGradientError, match="rank 2"):
            optimizer.step()
        torch.testing.assert_close(model.state_dict(), network().state_dict(), rtol=0, atol=0)

    pools[THREE_RANKS].configure(PERSEUS_ALLREDUCE_NANCHECK="1").run(step)
