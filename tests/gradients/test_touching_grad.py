"""The program reads and edits `.grad`, whose memory and type need not be the usual ones."""

import pytest
import torch
from torch import nn

import perseus.torch.horovod as hvd
from perseus.torch.optim import mixed_precision
from support.jobs import THREE_RANKS
from support.own_passes import HAS_SCALER, SEVERAL_BUCKETS, on_each_rank
from support.pool import on_every_rank
from support.reference import values
from support.training import loss_of, matches_one_process, network, sgd

# Wide enough that a bucket is still on its way when the next hook runs.
WIDTH = 300


@pytest.fixture
def job(pools):
    return pools[THREE_RANKS].configure(**SEVERAL_BUCKETS)


def clipped(grad):
    return grad * (0.01 / grad.norm()).clamp(max=1)


def hook_in_place(parameter):
    def hook(parameter):
        parameter.grad.copy_(clipped(parameter.grad))

    parameter.register_post_accumulate_grad_hook(hook)


def hook_that_assigns(parameter):
    parameter.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", clipped(p.grad)))


def hook_on_the_tensor(parameter):
    parameter.register_hook(clipped)


def hook_on_the_accumulator(parameter):
    def hook(*_):
        parameter.grad.data.copy_(clipped(parameter.grad))

    accumulator = parameter.expand_as(parameter).grad_fn.next_functions[0][0]
    accumulator.register_hook(hook)
    return accumulator  # the hook dies with it


@pytest.mark.parametrize("added", ["before wrapping", "after wrapping", "after a step"])
@pytest.mark.parametrize(
    "add_hook", [hook_in_place, hook_that_assigns, hook_on_the_tensor, hook_on_the_accumulator]
)
@matches_one_process
def test_a_hook_clips_the_ranks_own_gradient(side, add_hook, added):
    model, kept = network(WIDTH), []

    def add_hooks(now):
        kept.extend(map(add_hook, model.parameters()) if now == added else ())

    add_hooks("before wrapping")
    optimizer = side.wrap(torch.optim.SGD(model.parameters(), lr=10), model)
    add_hooks("after wrapping")
    for step in range(4):
        optimizer.zero_grad()
        loss = loss_of(model, step, WIDTH)
        on_each_rank(side, model, lambda rank, loss=loss: loss(rank).backward())
        optimizer.step()
        add_hooks("after a step" if step == 0 else None)
    return model.state_dict()


@on_every_rank
def test_a_hook_in_a_further_pass_sees_the_sum_of_the_ranks_own():
    weight, seen = nn.Parameter(torch.zeros(1)), []
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1))
    weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.item()))
    for factor in (3, 30):
        (weight * factor * hvd.rank()).sum().backward()
    optimizer.step()
    assert seen == [3 * hvd.rank(), 33 * hvd.rank()]
    assert weight.item() == -33


# Each leaves `.grad` as the first number times what it was, plus `own`.
EDITS = {
    "add_": (1, lambda p, own: p.grad.add_(own)),
    "data.add_": (1, lambda p, own: p.grad.data.add_(own)),
    "data.copy_": (0, lambda p, own: p.grad.data.copy_(own)),
    "through NumPy": (0, lambda p, own: p.grad.numpy().fill(own[0].item())),
    "assign data": (0, lambda p, own: setattr(p.grad, "data", own)),
    "assign grad": (2, lambda p, own: setattr(p, "grad", 2 * p.grad + own)),
}


def edited_update(edit, term, synchronizes, **options):
    """The gradients of the ranks are 0, 3 and 6."""
    weight = nn.Parameter(torch.zeros(5))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1), **options)
    for _ in range(3):
        optimizer.zero_grad()
        (weight * 3 * hvd.rank()).sum().backward()
        if synchronizes:
            optimizer.synchronize()
        edit(weight, torch.full((5,), float(term)))
        optimizer.step()
    return (weight / -3).tolist()


@pytest.mark.parametrize("synchronizes", [False, True], ids=["after backward", "after synchronize"])
@pytest.mark.parametrize("name", EDITS)
@on_every_rank
def test_edits_that_differ_among_ranks_are_averaged_again(name, synchronizes):
    factor, edit = EDITS[name]
    assert edited_update(edit, 30 * hvd.rank() + 3, synchronizes) == [3 * factor + 33] * 5


@pytest.mark.parametrize("synchronizes", [False, True], ids=["after backward", "after synchronize"])
@pytest.mark.parametrize("name", EDITS)
@on_every_rank
def test_equal_edits_are_not_summed_again(name, synchronizes):
    factor, edit = EDITS[name]
    assert edited_update(edit, 30, synchronizes, op=hvd.Sum) == [9 * factor + 30] * 5


@on_every_rank
def test_an_edit_of_one_element_on_one_rank():
    def edit(weight, own):
        if hvd.rank() == 2:
            weight.grad.data[3] += 30

    assert edited_update(edit, 0, synchronizes=False) == [3, 3, 3, 13, 3]


@matches_one_process
def test_a_gradient_is_the_ranks_own_before_the_last_declared_pass(side):
    model = network()
    optimizer = side.wrap(sgd(model), model, backward_passes_per_step=2)
    for step in range(0, 6, 2):

        def passes(rank, step=step):
            loss_of(model, step)(rank).backward()
            for parameter in model.parameters():
                parameter.grad.data.clamp_(-0.02, 0.02)
            loss_of(model, step + 1)(rank).backward()

        optimizer.zero_grad()
        on_each_rank(side, model, passes)
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize("on", [[0, 1, 2], [1]], ids=["all ranks", "one rank"])
@matches_one_process
def test_autograd_grad_is_no_pass(side, on):
    model = network()
    optimizer = side.wrap(sgd(model), model)

    def probe():
        if hvd.rank() in on:
            torch.autograd.grad(loss_of(model, 9)(hvd.rank()), list(model.parameters()))

    for step in range(3):
        optimizer.zero_grad()
        probe()
        side.mean(loss_of(model, step)).backward()
        probe()
        nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        probe()
        optimizer.step()
    return model.state_dict()


if HAS_SCALER:  # as old a torch as has none cannot compute in FP16 on the host either

    @pytest.mark.parametrize("is_wrapped", [False, True])
    @on_every_rank
    def test_autograd_grad_leaves_o2s_scaled_gradients_alone(is_wrapped):
        model = nn.Linear(2, 1, bias=False)
        nn.init.zeros_(model.weight)
        optimizer = torch.optim.SGD(model.parameters(), lr=2**26)
        if is_wrapped:
            optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
        mixed_precision(model, optimizer, loss_scale=2**16)
        inputs = torch.tensor([1.0, 2.0])
        # Unscaled, these gradients are below the smallest number of FP16.
        optimizer.scale_loss(model(inputs).sum() * 2**-28).backward()
        torch.autograd.grad(model(inputs).sum(), model.weight)
        optimizer.step()
        assert model.weight.tolist() == [[-0.25, -0.5]]


@pytest.mark.parametrize(
    "view",
    [lambda table: table.unsqueeze(0), lambda table: table.flatten().view(1, *table.shape)],
    ids=["unsqueeze", "view"],
)
@matches_one_process
def test_a_gradient_that_is_a_view_of_what_backward_still_reads(side, view):
    model = network(WIDTH)
    model.register_parameter("position", nn.Parameter(values(9, (WIDTH, WIDTH)) / 50))
    optimizer = side.wrap(torch.optim.SGD(model.parameters(), lr=1), model)
    for step in range(6):

        def loss(rank, step=step):
            inputs, targets = values(rank, (2, 1, WIDTH, WIDTH), seed=step)
            hidden = model[:3](inputs) + view(model.position)
            return (model[3:](hidden) - targets - rank).square().mean()

        optimizer.zero_grad()
        side.mean(loss).backward()
        optimizer.step()
    return model.state_dict()


@matches_one_process
def test_gradients_that_are_views_of_one_flat_buffer(side):
    model = network()
    flat = torch.zeros(sum(each.numel() for each in model.parameters()))
    for each, part in zip(model.parameters(), flat.split([p.numel() for p in model.parameters()])):
        each.grad = part.view_as(each)
    optimizer = side.wrap(sgd(model), model)
    for step in range(3):
        flat.zero_()
        side.mean(loss_of(model, step)).backward()
        flat.clamp_(-0.02, 0.02)
        optimizer.step()
    return model.state_dict()


class Recorder(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.seen = []

    def step(self, closure=None):
        self.seen += [each.grad.clone() for each in self.param_groups[0]["params"]]


if hasattr(torch.Tensor, "grad_dtype"):

    @pytest.mark.parametrize("absent", [None, 1], ids=["on all ranks", "not on one"])
    @on_every_rank
    def test_fp32_gradients_of_bf16_weights(absent):
        weights = [nn.Parameter(torch.zeros(4, dtype=torch.bfloat16)) for _ in range(2)]
        weights[0].grad_dtype = torch.float32
        optimizer = hvd.DistributedOptimizer(Recorder(weights))
        own = [3.0, 6.0, 3 * 2.0**-12]  # BF16 holds each of them, but not their mean
        for _ in range(2):
            optimizer.zero_grad()
            if hvd.rank() != absent:
                (sum(weights) * own[hvd.rank()]).sum().backward()
            optimizer.step()
        mean = torch.full((4,), (3 if absent is None else 1) + 2.0**-12)
        torch.testing.assert_close(optimizer.seen, [mean, mean.bfloat16()] * 2)
