"""FSDP and other users of a process group give on the backend what they give on Gloo."""

import functools

import numpy as np
import pytest
import torch
import torch.distributed as dist

from perseus.torch.optim import load_wire_state_dict, wire_state_dict
from support.blocks import assert_within_blocks
from support.ddp_programs import PROGRAMS
from support.groups import TURNED_OFF, run_in_group
from support.jobs import TCP_HOSTS, THREE_RANKS, TWO_RANKS
from support.reference import all_values, widened
from support.training import loss_of, network


def sharded(mesh_shape=None, folder=None, **options):
    from torch.distributed import checkpoint
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    names = ("copies", "shards") if mesh_shape else None
    mesh = init_device_mesh("cpu", mesh_shape or (dist.get_world_size(),), mesh_dim_names=names)
    model = network(7)  # which no number of ranks divides
    for module in (*model[::2], model):
        fully_shard(module, mesh=mesh, **options)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for step in range(6):
        model.set_requires_gradient_sync(step % 2 == 1)
        loss_of(model, step, width=7)(dist.get_rank()).backward()
        if step % 2:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
    state = model.state_dict()
    if folder:
        checkpoint.async_save(state, checkpoint_id=f"{folder}/{dist.get_backend()}").result()
        state = {name: torch.zeros_like(each) for name, each in state.items()}
        checkpoint.load(state, checkpoint_id=f"{folder}/{dist.get_backend()}")
    return {name: each.full_tensor() for name, each in state.items()}


def assert_as_on_gloo(job, program):
    found, expected = (
        run_in_group(job, each, program, **TURNED_OFF) for each in ("perseus", "gloo")
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("shape", [TWO_RANKS, THREE_RANKS], ids=["two", "three"])
@pytest.mark.parametrize("reshards", [True, False])
def test_fully_shard(pools, shape, reshards, tmp_path):
    program = functools.partial(sharded, folder=tmp_path, reshard_after_forward=reshards)
    assert_as_on_gloo(pools[shape].configure(), program)


def test_shards_of_copies_on_hosts(pools):
    assert_as_on_gloo(pools[TCP_HOSTS].configure(), functools.partial(sharded, (2, 2)))


@pytest.mark.parametrize("name", ["plain", "join, by active ranks", "ZeroRedundancyOptimizer"])
def test_ddps_own_reduction(pools, name):
    assert_as_on_gloo(pools[THREE_RANKS].configure(), PROGRAMS[name])


class Scales(torch.nn.Module):
    """Its tensors' gradients are given, and lie 20 orders of magnitude apart."""

    SHAPES = ((9, 7), (5,), (300, 101), (3,))

    def __init__(self):
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.zeros(each) for each in self.SHAPES)
        sizes = (1e10, 1e-10, 1e10, 1e-10)
        ranks = dist.get_world_size()
        self.given = [all_values(ranks, x) * size for x, size in zip(self.SHAPES, sizes)]

    def forward(self):
        own = (torch.from_numpy(each[dist.get_rank()]).float() for each in self.given)
        return sum((weight * each).sum() for weight, each in zip(self.weights, own))


def reduce_in_blocks(version, mesh_shape, bits):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard

    def gradients():
        called.zero_grad()
        called().backward()
        if version == 2:
            return [widened(each.grad.full_tensor()) for each in model.weights]
        with called.summon_full_params(called, with_grads=True):
            return [widened(each.grad) for each in model.weights]

    model = Scales()
    if version == 2:
        names = ("copies", "shards")[-len(mesh_shape) :]
        called = fully_shard(model, mesh=init_device_mesh("cpu", mesh_shape, mesh_dim_names=names))
    else:
        sharding = ShardingStrategy.FULL_SHARD if mesh_shape else ShardingStrategy.NO_SHARD
        called = FullyShardedDataParallel(
            model, sharding_strategy=sharding, device_id=torch.device("cpu"), use_orig_params=True
        )
    state, found = wire_state_dict(called), gradients()
    for result, everyone in zip(found, model.given):
        assert_within_blocks(result, everyone, bits or 16, reach=32)
    error = np.abs(found[2] - model.given[2].mean(0)).max() / 1e10
    assert error > 2.0**-bits if bits else error < 1e-6
    if bits:
        assert not np.array_equal(gradients()[2], found[2])
        load_wire_state_dict(called, state)
        assert np.array_equal(gradients()[2], found[2])
    plain, own = torch.full((4 * 33,), 1.0).cumsum(0), torch.empty(33)
    dist.reduce_scatter_tensor(own, plain)
    assert torch.equal(own, 4 * plain.view(4, 33)[dist.get_rank()])


@pytest.mark.parametrize(
    ("version", "mesh_shape", "bits"),
    [(2, (4,), 0), (2, (4,), 4), (2, (2, 2), 8), (1, (4,), 8), (1, (), 8)],
)
def test_gradients_cross_in_blocks_only_when_asked(pools, version, mesh_shape, bits):
    program = functools.partial(reduce_in_blocks, version, mesh_shape, bits)
    job = pools[TCP_HOSTS].configure()
    run_in_group(job, "perseus", program, PERSEUS_WIRE_BITS=str(bits or ""))
