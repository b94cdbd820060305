"""DistributedOptimizer gives one process's weights, for every kind of parameter."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import perseus.torch.horovod as hvd
from support.pool import on_every_rank
from support.reference import all_values, assert_rounded, values
from support.training import loss_of, matches_one_process, network, sgd, train


@matches_one_process
def test_a_parameter_that_no_rank_uses_keeps_no_gradient(side):
    model = network()
    optimizer = side.wrap(sgd(model), model)
    for step, layers in enumerate([4, 6, 2, 6, 4]):
        train(side, model[:layers], optimizer, [step])
        assert (model[4].weight.grad is None) == (layers < 6)
    return model.state_dict()


@matches_one_process
def test_thawing_freezing_and_adding_parameters(side):
    model = network()
    model[0].requires_grad_(False)
    optimizer = side.wrap(sgd(model[:4]), model)
    train(side, model, optimizer, [0, 1])
    model[0].requires_grad_(True)
    model[2].requires_grad_(False)
    train(side, model, optimizer, [2, 3])
    optimizer.add_param_group({"params": model[4].parameters()})
    return train(side, model, optimizer, [4, 5])


@matches_one_process
def test_tied_weights(side):
    model = network()
    model[4].weight = model[0].weight
    return train(side, model, side.wrap(sgd(model), model))


@pytest.mark.parametrize("reentrant", [True, False])
@matches_one_process
def test_checkpointed_segments_that_share_weights(side, reentrant):
    model = network()
    optimizer = side.wrap(sgd(model), model)

    def forward(inputs):
        hidden = model[:2](inputs)
        for _ in range(2):
            hidden = checkpoint(model[2:4], hidden, use_reentrant=reentrant)
        return model[4:](hidden)

    for step in range(3):
        optimizer.zero_grad()
        side.mean(loss_of(forward, step)).backward()
        optimizer.step()
    return model.state_dict()


@matches_one_process
def test_channels_last_on_some_ranks(side):
    torch.manual_seed(0)
    model = nn.Conv2d(3, 5, 2)
    if side.is_distributed and hvd.rank() % 2 == 0:
        model.to(memory_format=torch.channels_last)
    optimizer = side.wrap(sgd(model), model)
    for step in range(3):
        optimizer.zero_grad()
        side.mean(lambda rank: model(values(rank, (2, 3, 4, 4))).square().mean()).backward()
        optimizer.step()
        assert step == 0 or model.weight.grad.stride() == model.weight.stride()
    return model.state_dict()


@matches_one_process
def test_a_model_that_changes_its_type(side):
    model = network()
    optimizer = side.wrap(torch.optim.SGD(model.parameters(), lr=0.1), model)
    train(side, model, optimizer)
    train(side, model.double(), optimizer, dtype=torch.float64)
    return model.float().state_dict()


@on_every_rank
def test_parameters_of_every_type_and_odd_shapes():
    types = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64]
    shapes = [(), (0, 3), (1, 1, 5), (3000,)]
    parameters = [nn.Parameter(torch.zeros(s, dtype=dtype)) for dtype in types for s in shapes]
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(parameters, lr=1))
    for step in range(2):
        optimizer.zero_grad()
        grads = [values(hvd.rank(), each.shape, each.dtype, step) for each in parameters]
        torch.autograd.backward(parameters, grads)
        optimizer.step()
        for each in parameters:
            assert_rounded(each.grad, all_values(hvd.size(), each.shape, each.dtype, step).mean(0))


@pytest.mark.parametrize("sparse_as_dense", [False, True])
@matches_one_process
def test_sparse_gradients(side, sparse_as_dense):
    torch.manual_seed(0)
    model = nn.ModuleList([nn.Embedding(9, 6, sparse=True), nn.Linear(6, 1)])
    plain = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer = side.wrap(plain, model, sparse_as_dense=sparse_as_dense)

    def loss(rank):
        rows = torch.ones(6) if rank == 1 else model[0](torch.tensor([rank, 2, 2, 8]))
        return model[1](rows).square().mean()

    for _ in range(3):
        optimizer.zero_grad()
        side.mean(loss).backward()
        optimizer.step()
        assert model[0].weight.grad.is_sparse
    return model.state_dict()


@on_every_rank
def test_a_compressor_of_the_users_own():
    class Signs:
        compress = staticmethod(lambda tensor: (tensor.sign(), "context"))
        decompress = staticmethod(lambda tensor, context: tensor * len(context))

    weight = nn.Parameter(torch.zeros(50))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1), compression=Signs)
    weight.backward(values(hvd.rank(), (50,)))
    optimizer.step()
    everyone = all_values(hvd.size(), (50,))
    expected = (everyone / abs(everyone)).mean(0) * 7 if hvd.size() > 1 else everyone[0]
    assert_rounded(weight.grad, expected)
