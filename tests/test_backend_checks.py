"""The checks and the start line, where a program sums gradients itself."""

import functools
import gc
import math
import re
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as Ddp
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from perseus.errors import NonFiniteGradientError
from support import gpu
from support.groups import raises, run_in_group
from support.jobs import ONE_RANK, TCP_HOSTS, THREE_RANKS
from support.processes import wait_until
from support.training import loss_of, network, sgd

NAN_CHECK = {"PERSEUS_ALLREDUCE_NANCHECK": "1"}
PERF_CHECK = {"PERSEUS_PERF_CHECK_N_STEPS": "8"}


class Trainer:
    def __init__(self, model, optimizer=None):
        self.model, self.optimizer = model, optimizer or sgd(model)

    def backward(self, factor=1.0, scale=lambda loss: loss):
        self.optimizer.zero_grad()
        scale(loss_of(self.model, 0)(dist.get_rank()) * factor).backward()

    def step(self):
        self.optimizer.step()

    def weights(self):
        own = (each.detach() for group in self.optimizer.param_groups for each in group["params"])
        return torch.cat([getattr(each, "to_local", each.clone)().flatten() for each in own])


def shard(model, mesh=None):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model[::2], model):
        fully_shard(module, mesh=mesh)
    return model


def hybrid():
    from torch.distributed.device_mesh import init_device_mesh

    return Trainer(shard(network(), init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))))


def fsdp1():
    from torch.distributed.fsdp import FullyShardedDataParallel

    cpu = torch.device("cpu")
    return Trainer(FullyShardedDataParallel(network(), device_id=cpu, use_orig_params=True))


def zero(hook=None):
    ddp = Ddp(network())
    if hook:
        ddp.register_comm_hook(None, hook)
    return Trainer(ddp, ZeroRedundancyOptimizer(ddp.parameters(), torch.optim.Adam, lr=0.01))


class FlatShards(Trainer):
    """As DeepSpeed does: the optimizer has one part of a flat copy of the weights."""

    def __init__(self):
        model = network()
        whole = parameters_to_vector(model.parameters()).detach()
        self.own = whole.chunk(dist.get_world_size())[dist.get_rank()].clone().requires_grad_()
        super().__init__(model, torch.optim.Adam([self.own]))

    def backward(self, *args):
        self.model.zero_grad()
        super().backward(*args)
        self.own.grad = torch.empty_like(self.own)
        flat = parameters_to_vector(each.grad for each in self.model.parameters())
        dist.reduce_scatter(self.own.grad, list(flat.chunk(dist.get_world_size())))

    def step(self):
        super().step()
        parts = [torch.empty_like(self.own) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, self.own.detach())
        vector_to_parameters(torch.cat(parts), self.model.parameters())


def sharded():
    return Trainer(shard(network()))


# With the name of the first parameter.
TRAINERS = {
    "fully_shard": (sharded, "'0.weight'"),
    "hybrid": (hybrid, "'0.weight'"),
    "FSDP1": (fsdp1, "0.weight'"),
    "ZeRO": (zero, "'0.weight'"),
    "ZeRO with a hook": (functools.partial(zero, allreduce_hook), "0.weight'"),
    "flat shards": (FlatShards, "'parameter 0 of the optimizer'"),
}


def run(pools, program, shape=THREE_RANKS, backend="perseus", **variables):
    """Returns what the ranks have printed."""
    job = pools[shape].configure()
    return job.printed_by(run_in_group, job, backend, program, **variables)


def shape_for(name):
    return TCP_HOSTS if name == "hybrid" else THREE_RANKS


def on(rank, value):
    return value if dist.get_rank() == rank else 1.0


def assert_stopped(trainer, *words):
    before = trainer.weights()
    with raises(NonFiniteGradientError, *words) as caught:
        trainer.step()
    assert torch.equal(trainer.weights(), before)
    return str(caught.value)


def assert_goes_on(trainer):
    before = trainer.weights()
    trainer.backward()
    trainer.step()
    assert trainer.weights().isfinite().all() and not torch.equal(trainer.weights(), before)


@pytest.mark.parametrize("name", TRAINERS)
def test_a_nan_stops_the_step_on_every_rank(pools, name):
    make, parameter = TRAINERS[name]

    def program():
        trainer = make()
        for culprit, value in ((dist.get_world_size() - 1, math.nan), (1, math.inf)):
            assert_goes_on(trainer)
            trainer.backward(on(culprit, value))
            message = assert_stopped(trainer, f"{parameter}, from rank {culprit}")
            assert set(re.findall(r"rank (\d)", message)) == {str(culprit)}
        assert_goes_on(trainer)

    run(pools, program, shape_for(name), **NAN_CHECK)


class Spoil(torch.autograd.Function):
    """Makes the first element of a gradient NaN, which lies in the first rank's shard."""

    forward = staticmethod(lambda context, tensor: tensor.clone())
    backward = staticmethod(lambda context, grad: grad.index_fill(0, torch.tensor(0), math.nan))


def test_a_nan_in_one_shard_of_the_second_optimizer_in_a_mesh(pools):
    def program():
        trainer = hybrid()
        layers = trainer.model[::2]
        first, trainer.optimizer = sgd(layers[:2]), sgd(layers[2])
        if dist.get_rank() == 3:
            layers[2].register_forward_hook(
                lambda layer, _, output: output + 0 * Spoil.apply(layer.bias), prepend=True
            )
        trainer.backward()
        first.step()
        assert assert_stopped(trainer).endswith("of:\n  '4.bias', from rank 3")

    run(pools, program, TCP_HOSTS, **NAN_CHECK)


def test_ranks_that_only_pass_a_nan_on_are_not_named(pools):
    """Under tensor parallelism the result of one sum goes into the next."""

    def program():
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import parallel

        plan = dict(zip("0246", [parallel.ColwiseParallel(), parallel.RowwiseParallel()] * 2))
        model = parallel.parallelize_module(network(depth=4), init_device_mesh("cpu", (3,)), plan)
        trainer, own = Trainer(model), dist.new_group([1])
        model[0].weight.detach().to_local()[0] *= on(1, math.nan)
        for _ in range(5 * (dist.get_rank() == 1)):  # so that its sums have higher numbers
            dist.all_reduce(torch.ones(2), group=own)
        trainer.backward()
        with raises(NonFiniteGradientError) as caught:
            trainer.step()
        assert set(re.findall(r"rank (\d)", str(caught.value))) == {"1"}

    run(pools, program, **NAN_CHECK)


def test_the_nan_check_keeps_no_destroyed_group(pools):
    """The default group would keep its store, and so the port that the next one needs."""

    def program():
        group, trainer = dist.new_group(), Trainer(network())
        dist.all_reduce(torch.full((2,), math.nan), group=group)
        assert_goes_on(trainer)
        dist.all_reduce(torch.ones(2), group=group)
        membership = weakref.ref(group.membership)
        dist.destroy_process_group(group)
        del group
        assert wait_until(lambda: gc.collect() >= 0 and membership() is None, 10)

    run(pools, program, **NAN_CHECK)


@pytest.mark.parametrize("kind", ["GPU", "host"])
def test_only_what_is_in_the_gradients_counts(pools, kind):
    def program():
        trainer = FlatShards()
        trainer.backward(on(1, math.nan))
        trainer.own.grad.nan_to_num_()
        trainer.step()
        dist.all_reduce(torch.full((2,), on(2, math.inf)))
        assert_goes_on(trainer)
        trainer.backward(on(1, math.nan))  # and the program drops it
        assert_goes_on(trainer)
        parts = [torch.full_like(trainer.own, 3e38 * (rank == 1)) for rank in range(3)]
        dist.reduce_scatter(trainer.own.grad, parts)
        assert_stopped(trainer, "only once summed")
        trainer.backward()
        trainer.own.grad[0] = on(2, math.nan)
        assert_stopped(trainer, "from rank 2")

    variables = gpu.variables(seed=22) if kind == "GPU" else {}
    run_in_group(
        pools[THREE_RANKS].configure(**variables), "perseus", program, **NAN_CHECK, **variables
    )


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_scaler_skips_does_not_raise(pools, fused):
    def program():
        model, scaler = shard(network()), torch.amp.GradScaler("cpu", 1024.0)
        trainer = Trainer(model, torch.optim.Adam(model.parameters(), fused=fused))
        for factor in (1.0, on(1, math.inf), 1.0):
            before = trainer.weights()
            trainer.backward(factor, scaler.scale)
            scaler.step(trainer.optimizer)
            scaler.update()
            yield torch.equal(trainer.weights(), before), scaler.get_scale()

    def check():
        assert list(program()) == [(False, 1024), (True, 512), (False, 512)]

    run(pools, check, **NAN_CHECK)


def test_a_lone_rank_is_checked(pools):
    def program():
        trainer = sharded()
        trainer.backward(math.nan)
        assert_stopped(trainer, "'0.weight', from rank 0")

    run(pools, program, ONE_RANK, **NAN_CHECK)


def test_ranks_that_make_no_step_hold_nobody_up(pools):
    """Rank 2 waits for the next sum, and in the end it leaves."""

    def program():
        from torch.distributed.device_mesh import DeviceMesh

        pair = dist.new_group([0, 1])
        if dist.get_rank() < 2:
            trainer = Trainer(shard(network(), DeviceMesh.from_group(pair, "cpu")))
        for is_spoiled in (False, True, False):
            dist.all_reduce(torch.ones(2))
            if dist.get_rank() < 2 and is_spoiled:
                trainer.backward(on(1, math.nan))
                assert_stopped(trainer, "from rank 1")
            elif dist.get_rank() < 2:
                assert_goes_on(trainer)
            if dist.get_rank() == 0:
                assert_goes_on(Trainer(network()))

    assert "the NaN check leaves out group 0" in run(pools, program, **NAN_CHECK)


@pytest.mark.parametrize("name", ["fully_shard", "hybrid", "ZeRO", "flat shards"])
def test_a_slow_rank_is_named_once(pools, name):
    delay = 0.4 if name == "hybrid" else 0.12  # on a busy machine its own work takes 0.2 s

    def program():
        trainer = TRAINERS[name][0]()
        for _ in range(8):
            time.sleep(0.03 + delay * (dist.get_rank() == 2))
            assert_goes_on(trainer)

    printed = run(pools, program, shape_for(name), **PERF_CHECK)
    assert re.findall(r"step (\d+): rank (\d) on host .* is slow", printed) == [("8", "2")]


def test_a_slow_rank_is_named_after_some_have_made_steps_of_their_own(pools):
    def program():
        pair, trainer = dist.new_group([0, 1]), Trainer(network())
        for _ in range(3 * (dist.get_rank() < 2)):
            dist.all_reduce(torch.ones(2), group=pair)
            assert_goes_on(trainer)
        trainer = FlatShards()
        for _ in range(8):
            time.sleep(0.03 + 0.12 * (dist.get_rank() == 2))
            assert_goes_on(trainer)

    printed = run(pools, program, **PERF_CHECK)
    assert re.findall(r"rank (\d) on host .* is slow", printed) == ["2"]
    assert "leaves out" not in printed


def test_with_no_check_nothing_is_looked_at(pools):
    def program():
        trainer = FlatShards()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            trainer.backward(math.nan)
            trainer.step()
        assert not any("aminmax" in each.name for each in profile.events())

    run(pools, program)


def test_the_lines_say_what_is_compressed(pools):
    def two_models():
        Ddp(network()), Ddp(network())

    variables = {"PERSEUS_ACCUMULATE_N_STEPS": "2", "PERSEUS_CHANGE_HVD_ALLGATHER": "0"}
    run_on_hosts = functools.partial(run, pools, shape=TCP_HOSTS, **variables)
    start = (
        "wire format FP32, since collectives are not compressed; no effect without DDP: "
        "PERSEUS_ACCUMULATE_N_STEPS; no effect in this job: PERSEUS_CHANGE_HVD_ALLGATHER\n"
    )
    hops = "FP32 inside a host and blocks of 16 bits between hosts"
    wire = f"wire format {hops}; an update every 2 steps"
    printed = run_on_hosts(lambda: sharded().backward())
    assert printed.endswith(start) and printed.count("perseus") == 1
    printed = run_on_hosts(two_models)
    assert printed.endswith(f"{start}perseus: DDP's gradients have {wire}\n")
    printed = run_on_hosts(two_models, backend="gloo")
    assert wire in printed and printed.count("perseus") == 1


def test_on_another_backend_the_settings_are_reported(pools):
    def program():
        trainer = sharded()
        assert_goes_on(trainer)
        assert_goes_on(trainer)

    printed = run(pools, program, backend="gloo", **NAN_CHECK, AIAK_FUSED_OPTIMIZER="1")
    assert printed.count("no effect on them: PERSEUS_ALLREDUCE_NANCHECK, AIAK_FUSED_OPTIMIZER") == 1
