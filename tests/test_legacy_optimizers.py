"""Optimizers as Horovod codebases build, wrap and resume them give one process's weights."""

import copy
import functools
import gc

import pytest
import torch
from torch import nn

import perseus.torch.horovod as hvd
from support.jobs import THREE_RANKS
from support.pool import on_every_rank
from support.processes import TESTS
from support.training import loss_of, matches_one_process, network, sgd, train

# L-BFGS needs a closure, and SparseAdam sparse gradients: each has a test of its own.
CLASSES = [
    name
    for name, value in vars(torch.optim).items()
    if isinstance(value, type) and name not in ("Optimizer", "LBFGS", "SparseAdam")
]


@pytest.fixture
def job(pools):
    return pools[THREE_RANKS].configure()


@pytest.mark.parametrize("kind", CLASSES)
@matches_one_process
def test_every_class_resumes_from_a_checkpoint_that_one_rank_has(side, kind):
    def build():
        model = network().double()
        matrices = [each for each in model.parameters() if each.dim() == 2]  # all that Muon takes
        return model, side.wrap(getattr(torch.optim, kind)(matrices, lr=0.01), model)

    model, optimizer = build()
    train(side, model[:4], optimizer, [0, 1], dtype=torch.float64)  # the last layer gets no state
    weights, state = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    model, optimizer = build()
    if hvd.rank() == 1 or not side.is_distributed:
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    if side.is_distributed:
        hvd.broadcast_parameters(model.state_dict(), root_rank=1)
        hvd.broadcast_optimizer_state(optimizer, root_rank=1)
    return train(side, model, optimizer, [2, 3], dtype=torch.float64)


@pytest.mark.parametrize("sparse_as_dense", [False, True])
@matches_one_process
def test_sparse_adam_touches_only_the_rows_that_were_used(side, sparse_as_dense):
    torch.manual_seed(0)
    table = nn.Embedding(9, 3, sparse=True)
    plain = torch.optim.SparseAdam(table.parameters(), lr=0.1)
    optimizer = side.wrap(plain, table, sparse_as_dense=sparse_as_dense)

    def loss(step, rank):
        return table(torch.tensor([rank + 2 * step, 8])).square().sum()

    for step in range(3):
        optimizer.zero_grad()
        side.mean(functools.partial(loss, step)).backward()
        optimizer.step()
    return table.state_dict()


@matches_one_process
def test_broadcasting_a_fresh_state_is_no_step(side):
    model = network()
    optimizer = side.wrap(torch.optim.AdamW(model.parameters(), 0.1, weight_decay=0.1), model)
    if side.is_distributed:
        hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    return copy.deepcopy(model.state_dict()), train(side, model, optimizer)


@matches_one_process
def test_a_class_with_its_own_step_wrapped_in_mid_training(side):
    class Slowing(torch.optim.SGD):
        def __init__(self, parameters, rates):
            super().__init__(parameters, lr=0, momentum=0.9)
            self.rates, self.count = rates, 0

        def step(self):
            self.param_groups[0]["lr"] = self.rates[self.count]
            self.count += 1
            super().step()

    model = network()
    plain = Slowing(model.parameters(), [0.4, 0.3, 0.2, 0.1])
    loss_of(model, 0)(0).backward()
    plain.step()
    optimizer = side.wrap(plain, model)
    return train(side, model, optimizer, [1, 2, 3]), optimizer.count


@matches_one_process
def test_wrapping_a_wrapped_optimizer_sums_once(side):
    model = network()
    weight = 1 if side.is_distributed else hvd.size()
    optimizers = [sgd(model)]
    for step in range(3):
        optimizers.append(side.wrap(optimizers[-1], model, op=hvd.Sum))
        optimizers[-1].zero_grad()
        (side.mean(loss_of(model, step)) * weight).backward()
        optimizers[-1].step()
    return model.state_dict()


@pytest.mark.parametrize("order", [1, -1], ids=["older first", "newer first"])
@pytest.mark.parametrize("op", ["Average", "Sum"])
@pytest.mark.parametrize("passes", ["one for both", "one each"])
@matches_one_process
def test_two_optimizers_that_share_a_layer(side, passes, op, order):
    model = network()
    weight = hvd.size() if op == "Sum" and not side.is_distributed else 1
    optimizers = [
        side.wrap(sgd(part), model, op=getattr(hvd, op)) for part in (model[:4], model[2:])
    ][::order]
    for step in range(4):
        for stepping in [optimizers] if passes == "one for both" else zip(optimizers):
            model.zero_grad()
            (side.mean(loss_of(model, step)) * weight).backward()
            for optimizer in stepping:
                optimizer.step()
    return model.state_dict()


@matches_one_process
def test_an_optimizer_follows_backward_again_when_a_newer_one_is_dropped(side):
    model = network()
    optimizer = side.wrap(sgd(model), model)
    train(side, model, side.wrap(sgd(model), model), [0])
    gc.collect()
    model.zero_grad()
    side.mean(loss_of(model, 1)).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    optimizer.step()
    return model.state_dict()


@matches_one_process
def test_names_merged_from_several_models_with_frozen_ones(side):
    teacher, student = network().requires_grad_(False), network(depth=1)
    optimizer = sgd(student)
    if side.is_distributed:
        named = [*teacher.named_parameters("teacher"), *student.named_parameters("student")]
        optimizer = hvd.DistributedOptimizer(optimizer, named[:: -1 if hvd.rank() else 1])
    return train(side, nn.Sequential(student, teacher), optimizer)


@matches_one_process
def test_an_optimizer_of_the_users_own_on_raw_handles(side):
    class Averaging(torch.optim.SGD):
        def step(self):
            grads = [each.grad for each in self.param_groups[0]["params"]]
            handles = [hvd.allreduce_async_(x, True, f"grad {i}") for i, x in enumerate(grads)]
            for handle in handles:
                hvd.mpi_ops.synchronize(handle)
            super().step()

    model = network()
    if not side.is_distributed:
        return train(side, model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9))
    optimizer = Averaging(model.parameters(), lr=0.1 * (hvd.rank() + 1), momentum=0.9)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    return train(side, model, optimizer)


@matches_one_process
def test_emptying_horovods_private_set_of_parameters_does_no_harm(side):
    model = network()
    optimizer = side.wrap(sgd(model), model)
    optimizer._requires_update = set()
    return train(side, model, optimizer)


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@pytest.mark.parametrize("waiter", ["the program", "the optimizer"])
@on_every_rank
def test_a_gradient_sent_by_horovods_private_method(waiter, op):
    weight = nn.Parameter(torch.zeros(50_000))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1), op=op)
    weight.grad = torch.full_like(weight, hvd.rank())
    optimizer._handles[weight] = handle, context = optimizer._allreduce_grad_async(weight)
    if waiter == "the program":
        reduced = optimizer._compression.decompress(hvd.synchronize(handle), context)
        assert reduced.data_ptr() == weight.grad.data_ptr()
    else:
        optimizer.synchronize()
    assert weight.grad.unique().tolist() == [3 if op == hvd.Sum else 1]
    hvd.barrier()


@on_every_rank
def test_zero_grad_honours_set_to_none():
    weight = nn.Parameter(torch.zeros(3))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1))
    for set_to_none in (True, False, False, True):
        (weight * hvd.rank()).sum().backward()
        optimizer.step()
        assert weight.grad.tolist() == [1, 1, 1]
        optimizer.zero_grad(set_to_none=set_to_none)
        assert weight.grad is None if set_to_none else weight.grad.tolist() == [0, 0, 0]


@on_every_rank
def test_bfloat16_gradients_keep_their_range():
    weight = nn.Parameter(torch.zeros(2, dtype=torch.bfloat16))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1))
    for _ in range(2):
        optimizer.zero_grad()
        weight.backward(torch.tensor([2.0**100, 2.0**-100], dtype=weight.dtype) * hvd.rank())
        optimizer.step()
    assert weight.tolist() == [-(2.0**101), -(2.0**-99)]


@on_every_rank
def test_a_whole_optimizer_that_an_earlier_release_saved():
    """SGD with a rate and momentum of 0.5, one step on from zero with a gradient of [2, 4]."""
    path = TESTS / "stored/optimizer-without-process-sets.pickle"
    optimizer = torch.load(path, weights_only=False)
    assert (optimizer.op, optimizer.backward_passes_per_step) == (hvd.Sum, 2)
    [weight] = optimizer.param_groups[0]["params"]
    (weight * hvd.rank()).sum().backward()
    optimizer.step()
    assert weight.tolist() == [-1 - (1 + 3) / 2, -2 - (2 + 3) / 2]
