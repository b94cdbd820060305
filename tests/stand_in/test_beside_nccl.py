"""DDP on GPUs, in a group of torch's whose backend passes for NCCL."""

import functools
import os
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as Ddp

import perseus.torch.horovod as hvd
from perseus.errors import DivergenceError, NonFiniteGradientError, SettingsError
from perseus.torch.compat import distributed
from perseus.torch.ddp import beside_nccl
from support import gpu
from support.ddp_programs import PROGRAMS, train
from support.groups import TURNED_OFF, counting_rounds, raises, run_in_group
from support.jobs import THREE_RANKS, TWO_RANKS
from support.pool import environment
from support.training import loss_of, network

pytestmark = pytest.mark.gpu

NCCL = "nccl_on_gloo"
WIDTH = 512  # a layer is 1 MiB
ON_TCP = {"hosts": [0, 1]}


@pytest.fixture
def job_with(pools):
    def configure(shape=TWO_RANKS, **options):
        job = pools[shape].configure(**gpu.variables(**options))
        job.run(gpu.register_gloo_as_nccl)
        return job

    yield configure
    for shape in (TWO_RANKS, THREE_RANKS):
        pools[shape].run(setattr, beside_nccl, "_has_had_group", False)


class SumsInBackward(torch.autograd.Function):
    """As SyncBatchNorm does, which torch has only for real GPUs."""

    @staticmethod
    def forward(ctx, inputs):
        return inputs.view_as(inputs)

    @staticmethod
    def backward(ctx, grad):
        dist.all_reduce(torch.ones(1))
        return grad


@pytest.mark.parametrize("company", ["none", "find_unused", "second group", "SyncBatchNorm"])
def test_buckets_leave_during_backward(job_with, company):
    def count():
        model, early = network(WIDTH, 8), []
        if company == "second group":
            dist.new_group()
        if company == "SyncBatchNorm":
            model[7].register_forward_hook(lambda _, __, output: SumsInBackward.apply(output))
        ddp = Ddp(model, bucket_cap_mb=1, find_unused_parameters=company == "find_unused")
        communicators = gpu.count("communicators")
        assert communicators == 1 and gpu.count("cold_communicators") == 0
        train(ddp, range(2), width=WIDTH)
        loss = loss_of(ddp, 0, WIDTH)(dist.get_rank())
        model[0].weight.register_hook(lambda _: early.append(gpu.count("collectives")))
        before = gpu.count("collectives")
        loss.backward()
        assert gpu.count("communicators") == communicators
        assert "NCCL_LAUNCH_ORDER_IMPLICIT" not in os.environ
        return early[0] - before, gpu.count("collectives") - before

    job = job_with(**ON_TCP)
    for early, in_all in run_in_group(job, NCCL, count, PERSEUS_GLOO_NETWORK_INTERFACE="lo"):
        assert early >= 7 and in_all - early <= 2


def test_an_overflow_on_tcp_is_sent_again(job_with):
    def check():
        ddp = Ddp(network(WIDTH, 3), bucket_cap_mb=1)
        for step in range(6):
            ddp.zero_grad()
            sizes = [1e6 if (index + step) % 3 == 0 else 1 for index in range(6)]
            ddp(torch.ones(1, WIDTH))
            parts = zip(ddp.parameters(), sizes)
            sum((each * size * (1 + dist.get_rank())).sum() for each, size in parts).backward()
            for each, size in zip(ddp.parameters(), sizes):
                assert (each.grad == 1.5 * size).all()

    variables = {"PERSEUS_GLOO_NETWORK_INTERFACE": "lo", "PERSEUS_ALLREDUCE_DTYPE": "0"}
    run_in_group(job_with(**ON_TCP), NCCL, check, **variables)


@pytest.mark.oldest
@pytest.mark.parametrize("backend", [None, f"cpu:{NCCL}", "cpu:gloo,cuda:gloo"])
def test_groups_with_no_backend_or_one_for_each_device(job_with, backend):
    def program():
        dist.new_group(backend=f"cpu:{NCCL}")
        return PROGRAMS["plain"](), dist.get_backend()

    job = job_with()
    found = run_in_group(job, backend, program, PERSEUS_GPU_TRANSPORT="nccl")
    for own, expected in zip(found, run_in_group(job, backend, program, **TURNED_OFF)):
        torch.testing.assert_close(own[0], expected[0])
        assert own[1] == expected[1]


def served(program):
    """With whether Perseus has made rounds, and averaged on its own lanes."""
    with counting_rounds() as rounds, gpu.counting("avg_collectives") as risen:
        result = program()
    return result, bool(rounds), bool(risen["avg_collectives"])


@pytest.mark.parametrize(
    ("options", "variables", "has_rounds", "has_lanes", "line"),
    [
        ({}, {}, False, False, "by itself, which is fastest: its GPUs are in one host"),
        ({**ON_TCP, "rdma": True}, {}, False, False, "by itself, .*: its hosts have RDMA"),
        (ON_TCP, {"PERSEUS_ALLREDUCE_DTYPE": "1"}, False, False, "itself, .* not compressed"),
        ({}, {"PERSEUS_ALLREDUCE_NANCHECK": "1"}, True, False, "its group's own allreduce"),
        ({}, {"PERSEUS_ALLREDUCE_STREAMS": "2"}, True, True, "up to 2 lanes, .* take turns"),
    ],
    ids=["one host", "RDMA", "exact on TCP", "NaN check", "lanes"],
)
def test_who_reduces(job_with, options, variables, has_rounds, has_lanes, line):
    job, program = job_with(**options), functools.partial(served, PROGRAMS["plain"])
    expected = run_in_group(job, NCCL, program, **TURNED_OFF)
    before = len(job.printed())
    found = run_in_group(job, NCCL, program, PERSEUS_GLOO_NETWORK_INTERFACE="lo", **variables)
    assert len(re.findall(line, job.printed()[before:])) == 1
    for (result, *how), (reference, *_) in zip(found, expected):
        torch.testing.assert_close(result, reference)
        assert how == [has_rounds, has_lanes]


@pytest.mark.parametrize(
    "name", ["join, by active ranks", "find_unused_parameters", "types and layouts", "pickled"]
)
def test_buckets_that_are_handed_over_give_ddps_weights(job_with, name):
    job = job_with(THREE_RANKS)
    expected = run_in_group(job, NCCL, PROGRAMS[name], **TURNED_OFF)
    found = run_in_group(job, NCCL, PROGRAMS[name], PERSEUS_ALLREDUCE_NANCHECK="1")
    torch.testing.assert_close(found, expected)


def test_only_the_checks_that_are_asked_for_are_kept(job_with):
    def spoil():
        ddp = Ddp(network())
        train(ddp, range(2))
        ddp.module[2].bias.register_hook(lambda grad: grad / (1 - dist.get_rank()))
        with raises(NonFiniteGradientError, "'2.bias', from rank 1"):
            train(ddp, [2])

    def diverge():
        ddp = Ddp(network())
        with torch.no_grad():
            ddp.module[0].bias += dist.get_rank()
        train(ddp, range(2))

    def diverge_unnoticed():
        with mock.patch("warnings.warn") as warn:
            diverge()
        assert not warn.called

    def diverge_noticed():
        with raises(DivergenceError, "'0.bias' differs"):
            diverge()

    job = job_with()
    run_in_group(job, NCCL, spoil, PERSEUS_ALLREDUCE_NANCHECK="1")
    run_in_group(job, NCCL, diverge_unnoticed, PERSEUS_ALLREDUCE_NANCHECK="1")
    run_in_group(job, NCCL, diverge_noticed, PERSEUS_REPLICA_CHECK="raise")


def test_a_graph_captures_the_groups_own_allreduce(job_with):
    def program():
        ddp = Ddp(network())
        train(ddp, range(2))
        gpu.set_stand_in(capturing=1)
        try:
            with gpu.counting("collectives") as risen, gpu.other_stream(hvd.rank()) as (use, _):
                use()
                result = train(ddp, range(2))
        finally:
            gpu.set_stand_in(capturing=0)
        assert risen == {"collectives": 0}
        return result

    def refused():
        with raises(SettingsError, "PERSEUS_ACCUMULATE_N_STEPS", "CUDA graph"):
            program()

    job = job_with()
    found = run_in_group(job, NCCL, program, PERSEUS_GPU_TRANSPORT="nccl")
    torch.testing.assert_close(found, run_in_group(job, NCCL, program, **TURNED_OFF))
    run_in_group(job, NCCL, refused, PERSEUS_ACCUMULATE_N_STEPS="2")


def test_models_whose_buckets_cross_do_not_mix_unnoticed(job_with):
    def cross():
        models = [Ddp(network(depth=1)) for _ in range(2)]
        outer = Ddp(nn.Linear(6, 6))
        for crosses in (False, False, True):
            first, second = models[:: -1 if crosses and dist.get_rank() else 1]
            with raises(RuntimeError, "rank") if crosses else torch.enable_grad():
                outer(second(first(torch.ones(6)))).sum().backward()

    job = job_with()
    job.forget_job()
    run_in_group(job, NCCL, cross, 2, PERSEUS_GPU_TRANSPORT="nccl", GLOO_TIMEOUT_SECONDS="2")


def test_the_interface_is_set_before_torchs_first_communicator(job_with):
    def check():
        assert os.environ["NCCL_SOCKET_IFNAME"] == "=lo"
        has_connected = mock.patch.object(distributed, "may_have_connected", lambda _: True)
        late = environment({"NCCL_SOCKET_IFNAME": "^docker"})
        with has_connected, late, pytest.warns(RuntimeWarning, match="INTERFACE has no effect"):
            Ddp(network())

    variables = {"PERSEUS_NCCL_NETWORK_INTERFACE": "lo", "NCCL_SOCKET_IFNAME": "eth7"}
    run_in_group(job_with(), NCCL, check, **variables)


def test_no_launch_order_beside_torchs_nccl(job_with):
    def order():
        hvd.allreduce(torch.ones(1))
        return os.environ.get("NCCL_LAUNCH_ORDER_IMPLICIT")

    job_with().forget_job()
    assert job_with(**ON_TCP).run(order) == ["1"] * 2
    job_with().forget_job()
    assert run_in_group(job_with(**ON_TCP), NCCL, order) == [None] * 2
