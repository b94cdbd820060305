"""Has a pool's ranks act as one job after another on a folder of checkpoints."""

import pytest
import torch

import perseus.torch.horovod as hvd
from perseus.errors import CheckpointError
from perseus.torch.horovod.elastic.checkpoints import checkpointer
from support.training import OneOfTheRanks, network, train


def as_a_new_program():
    checkpointer._indices.clear()


def with_folder(pool, folder, seconds=0, **variables):
    variables |= {"PERSEUS_CHECKPOINT_DIR": str(folder), "PERSEUS_CHECKPOINT_SECONDS": str(seconds)}
    return pool.configure(**variables)


def make_state(width=6, kind=torch.optim.Adam, **more):
    model = network(width)
    optimizer = OneOfTheRanks().wrap(kind(model.parameters(), lr=0.01), model)
    return hvd.elastic.TorchState(model, optimizer, step=0, **more)


def train_until(steps, make=make_state):
    """Returns the step at which it started."""

    @hvd.elastic.run
    def go_on(state):
        first = state.step
        while state.step < steps:
            train(OneOfTheRanks(), state.model, state.optimizer, [state.step])
            state.step += 1
            state.commit()
        return first

    as_a_new_program()
    return go_on(make())


def refusal(make=make_state):
    with pytest.raises(CheckpointError) as caught:
        train_until(100, make)
    return str(caught.value)


def contents_of(folder):
    return {each.name: each.read_bytes() for each in folder.iterdir()}
