import collections
import copy

import pytest
import torch
from torch import nn

import perseus.torch.horovod as hvd
from support.pool import on_every_rank
from support.training import loss_of


def model_of(rank):
    torch.manual_seed(rank)
    model = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 6))
    for _ in range(rank + 1):
        model(torch.randn(4, 6))
    return model


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@on_every_rank
def test_broadcast_of_a_state_dict_includes_buffers():
    model, root = model_of(hvd.rank()), hvd.size() - 1
    hvd.broadcast_parameters(model.state_dict(), root_rank=root)
    assert_same(model.state_dict(), model_of(root).state_dict())


@on_every_rank
def test_broadcast_of_generators_and_lists():
    for select in (nn.Module.named_parameters, nn.Module.parameters):
        for collect in (iter, list):
            model = model_of(hvd.rank())
            hvd.broadcast_parameters(collect(select(model)), 0)
            assert_same(list(model.parameters()), list(model_of(0).parameters()))


@on_every_rank
def test_broadcast_of_a_dict_in_any_order_with_other_values():
    rank = hvd.rank()
    items = [("a", torch.tensor(rank)), ("b", torch.tensor(rank + 10)), ("epoch", rank + 5)]
    state = dict(items[:: -1 if rank % 2 else 1])
    hvd.broadcast_parameters(state, 0)
    assert state == {"a": 0, "b": 10, "epoch": 5}


@pytest.mark.parametrize("kind", ["Adam", "Adagrad", "ASGD", "LBFGS"])
@pytest.mark.parametrize("who_has_state", ["root", "others"])
@on_every_rank
def test_broadcast_of_optimizer_state(kind, who_has_state):
    def optimizer_of(rank):
        model = model_of(0)
        optimizer = getattr(torch.optim, kind)(model.parameters(), lr=0.01 * (rank + 1))
        if (rank == 0) == (who_has_state == "root"):
            optimizer.step(lambda: (loss := loss_of(model, 0)(rank)).backward() or loss)
        return model, optimizer

    model, optimizer = optimizer_of(hvd.rank())
    weights = copy.deepcopy(model.state_dict())
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    found, expected = optimizer.state_dict(), optimizer_of(0)[1].state_dict()
    assert found["param_groups"] == expected["param_groups"]
    assert_same(found["state"], expected["state"])
    assert_same(model.state_dict(), weights)


@on_every_rank
def test_broadcast_object():
    root = hvd.size() - 1
    for value in [None, "naïve", collections.Counter("abca"), b"x" * 3_000_000]:
        assert hvd.broadcast_object(value if hvd.rank() == root else ..., root) == value
    rank = hvd.rank()
    assert hvd.broadcast_object(lambda x: x + rank, root)(1) == 1 + root


@on_every_rank
def test_allgather_object():
    def value_of(rank):
        return {"rank": rank, "text": "é" * 40_000 * rank}

    assert hvd.allgather_object(value_of(hvd.rank())) == list(map(value_of, range(hvd.size())))
