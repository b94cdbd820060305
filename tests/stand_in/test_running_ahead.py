"""What an exact, steady step costs, and what keeps its order while the host runs ahead."""

import collections
import contextlib
import ctypes
import json
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parallel import DistributedDataParallel as Ddp

import perseus.torch.horovod as hvd
from perseus.runtime import current
from perseus.torch import cuda
from perseus.torch.ddp import groups
from perseus.torch.optim import ShardedOptimizer
from support import gpu
from support.groups import HAS_BACKEND, run_in_group
from support.jobs import TWO_RANKS
from support.training import OneOfTheRanks, loss_of, network, sgd, train

pytestmark = pytest.mark.gpu

WIDTH, STEPS = 512, 3  # a layer is 1 MiB
STEADY = {"HOROVOD_AUTOTUNE": "0", **gpu.variables()}
COUNTERS = "host_waits", "kernel_launches", "collectives", "avg_collectives", "in_place_collectives"


def fresh_job(pools, **variables):
    pools[TWO_RANKS].forget_job()
    job = pools[TWO_RANKS].configure(**{**STEADY, **variables})
    job.forget_job()  # the weights are rubbish afterwards
    return job


def cost_of_steps(job, step, path, hold_ms=30_000):
    """The stand-in's counts for each step, and what rank 0's timeline shows to be negotiated."""
    for _ in range(5):
        step()
    if job.placement.rank == 0:
        job.timeline.start(path, False)
    with gpu.moving_no_data(job.engine), gpu.held(hold_ms), gpu.counting(*COUNTERS) as risen:
        for _ in range(STEPS):
            step()
    job.timeline.stop()
    events = json.loads(path.read_text()) if job.placement.rank == 0 else []
    negotiated = [x for x in events if x["name"].startswith("NEGOTIATE") and x["ph"] == "b"]
    risen.update(
        collections.Counter("votes" if ".vote" in str(x) else "others" for x in negotiated)
    )
    return {name: count / STEPS for name, count in risen.items()}


def horovod_step(make=hvd.DistributedOptimizer, clips=False):
    model = network(WIDTH, 4)
    optimizer = make(sgd(model), model.named_parameters())

    def step():
        optimizer.zero_grad()
        loss_of(model, 0, WIDTH)(hvd.rank()).backward()
        if clips:
            optimizer.synchronize()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        with optimizer.skip_synchronize() if clips else contextlib.nullcontext():
            optimizer.step()

    return step


@pytest.mark.parametrize(
    ("options", "variables", "negotiations"),
    [
        ({}, {}, {"votes": 2, "others": 4}),
        ({"clips": True}, {}, {"votes": 2, "others": 4}),
        ({}, {"PERSEUS_OFFLINE_NEG": "1"}, {"votes": 1}),
    ],
    ids=["plain", "clipped", "replayed"],
)
def test_an_optimizers_step_waits_for_no_gpu(pools, tmp_path, options, variables, negotiations):
    def count():
        return cost_of_steps(current.job(), horovod_step(**options), tmp_path / "timeline")

    first, second = fresh_job(pools, **variables).run(count)
    assert first["host_waits"] == second["host_waits"] == 0
    assert {name: first[name] for name in first if name not in COUNTERS} == negotiations


def test_a_sharded_step_scatters_and_waits_for_no_gpu(pools, tmp_path):
    def count():
        with gpu.counting("reduce_scatters") as risen:
            cost = cost_of_steps(current.job(), horovod_step(ShardedOptimizer), tmp_path / "times")
        return cost["host_waits"], risen["reduce_scatters"] / (5 + STEPS)

    assert fresh_job(pools).run(count) == [(0, 4)] * 2


@pytest.mark.parametrize("name", ["PERSEUS_ALLREDUCE_NANCHECK=1", "PERSEUS_ALLREDUCE_DTYPE=0"])
def test_the_host_waits_for_a_value_that_it_needs(pools, tmp_path, name):
    def count():
        return cost_of_steps(current.job(), horovod_step(), tmp_path / "timeline", 20)

    for cost in fresh_job(pools, **dict([name.split("=")])).run(count):
        assert cost["host_waits"] >= 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16][: 1 + HAS_BACKEND], ids=str)
@pytest.mark.parametrize("backend", ["gloo", "perseus"][: 1 + HAS_BACKEND])
def test_ddps_buckets_are_averaged_where_they_are(pools, tmp_path, backend, dtype):
    def count():
        model = network(WIDTH, 4).to(dtype)
        ddp = Ddp(model, bucket_cap_mb=dtype.itemsize / 4)
        optimizer = sgd(ddp)

        def step():
            optimizer.zero_grad()
            loss_of(ddp, 0, WIDTH, dtype)(hvd.rank()).backward()
            optimizer.step()

        job, _ = groups.comm_of(ddp.process_group, ddp.device)
        cost = cost_of_steps(job, step, tmp_path / "timeline")
        return cost, len(ddp.reducer._get_zeros_like_grad_buckets())

    (cost, buckets), _ = run_in_group(fresh_job(pools), backend, count, HOROVOD_AUTOTUNE="0")
    expected = dict.fromkeys(COUNTERS[2:], buckets)
    tickets = {"others": buckets} if backend == "perseus" else {}
    assert buckets > 2
    assert cost == {"host_waits": 0, "kernel_launches": 0, "votes": 1, **expected, **tickets}


def test_a_blocking_collective_returns_what_any_stream_may_use(pools):
    def count():
        hvd.allreduce(torch.ones(1))
        with gpu.held(20):
            assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == 2
            assert hvd.synchronize(hvd.allgather_async(torch.ones(1))).tolist() == [1, 1]

    fresh_job(pools).run(count)


def test_a_step_on_another_stream_follows_the_round(pools):
    def check():
        model = network()
        optimizer = OneOfTheRanks().wrap(sgd(model), model)
        train(OneOfTheRanks(), model, optimizer)
        stream, no_data = gpu.other_stream(hvd.rank()), gpu.moving_no_data(current.job().engine)
        with stream as (use, is_busy), no_data, gpu.held():
            loss_of(model, 0)(hvd.rank()).backward()
            assert not is_busy(after=0.1)
            use()
            optimizer.synchronize()
            assert is_busy(after=0.1)

    fresh_job(pools).run(check)


def test_a_dropped_operations_tensor_is_freed_by_a_later_call(pools):
    def check():
        hvd.allreduce(torch.ones(1))
        tensor = torch.ones(8)
        memory = StorageWeakRef(tensor.untyped_storage())
        with gpu.held():
            hvd.allreduce_async_(tensor)
            del tensor
            assert not memory.expired()
        for _ in range(2):
            hvd.allreduce(torch.ones(1))
        assert memory.expired()

    fresh_job(pools).run(check)


def feed_two_optimizers(step, model, optimizers):
    """Only rank 0 uses the last layer, whose optimizer learns first."""
    loss_of(model[:-2] if hvd.rank() else model, step)(hvd.rank()).backward()
    for optimizer in optimizers:
        optimizer.step()


def sum_on_either_side_of_backward(step, model, optimizers):
    loss, start = loss_of(model, step)(hvd.rank()), hvd.allreduce_async
    handle = None if hvd.rank() else start(loss.detach(), name="loss")
    loss.backward()
    handle = handle or start(loss.detach(), name="loss")
    for optimizer in optimizers:
        optimizer.step()
    hvd.synchronize(handle)


@pytest.mark.parametrize("take_step", [feed_two_optimizers, sum_on_either_side_of_backward])
def test_a_replay_keeps_its_tickets_where_the_ranks_differ_in_order(pools, take_step):
    def program():
        model = network(depth=3)
        parts = model[2:], model[:2]
        optimizers = [hvd.DistributedOptimizer(sgd(x), x.named_parameters()) for x in parts]
        for step in range(8):
            model.zero_grad()
            take_step(step, model, optimizers)
        return model.state_dict()

    found = fresh_job(pools, PERSEUS_OFFLINE_NEG="1").run(program)
    torch.testing.assert_close(found, pools[TWO_RANKS].configure().run(program))


if HAS_BACKEND:

    def test_the_backend_waits_for_no_gpu_and_sends_bf16_as_it_is(pools):
        def count():
            whole, half = (
                torch.ones(2000, dtype=torch.bfloat16),
                torch.ones(1000, dtype=torch.bfloat16),
            )
            dist.all_reduce(torch.ones(1))
            dist.barrier()
            counters = "host_waits", "kernel_launches", "collective_bytes", "reduce_scatters"
            with gpu.held(), gpu.counting(*counters) as risen:
                dist.all_reduce(whole)
                dist.all_gather_into_tensor(whole, half)
                work = dist.reduce_scatter_tensor(half, whole, dist.ReduceOp.AVG, async_op=True)
                work.wait()
                dist.all_reduce(half, async_op=True).get_future().then(
                    lambda done: done.value()
                ).wait()
                assert not work.is_completed()
            dist.barrier()
            assert work.is_completed() and (half == 2).all()
            return list(risen.values())

        assert run_in_group(fresh_job(pools), "perseus", count) == [[0, 0, 12_000, 1]] * 2

    def test_that_a_futures_stream_waits_does_not_let_a_later_collective_overtake(pools):
        def check():
            tensor, own_thread = torch.ones(8), threading.current_thread()
            dist.all_reduce(torch.ones(1))
            with gpu.other_stream(hvd.rank()) as (use, _):
                use()
                side = cuda.current_stream(hvd.rank())
                with mock.patch.object(
                    cuda,
                    "current_stream",
                    lambda _: side * (threading.current_thread() != own_thread),
                ):
                    gpu.stand_in().stand_in_compute(hvd.rank(), None, ctypes.c_long(300_000_000))
                    future = dist.all_reduce(tensor, async_op=True).get_future()
                    while not future.done():
                        time.sleep(0.001)
                    dist.reduce(tensor, 0, async_op=True).wait()
                    dist.barrier()
            return tensor.tolist()

        assert run_in_group(fresh_job(pools), "perseus", check) == [[4] * 8, [2] * 8]
