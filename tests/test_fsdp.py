"""FSDP and other users of a process group give on the backend what they give on Gloo."""

import functools

import pytest
import torch
import torch.distributed as dist

from support.ddp_programs import PROGRAMS
from support.groups import TURNED_OFF, run_in_group
from support.jobs import TCP_HOSTS, THREE_RANKS, TWO_RANKS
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
