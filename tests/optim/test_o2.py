"""mixed_precision(). Its gradients are given, and exact in FP16, so NumPy can follow it."""

import collections
import copy
import dataclasses
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import perseus.torch.horovod as hvd
from perseus.torch.optim import ShardedOptimizer, master_params, mixed_precision
from support.groups import run_in_group
from support.jobs import TWO_RANKS
from support.reference import widened

# Too small a step for a weight of 1 in FP16, whose neighbours are 5e-4 away.
RATE = 1e-4
COUNT = 5
WRAPPERS = ("DistributedOptimizer", "wrapped afterwards", "ShardedOptimizer", "DDP")


class Linear(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(COUNT))

    def forward(self, gradient):
        return (self.weight * gradient).float().sum()


def gradient_of(rank, step):
    return (torch.arange(COUNT) + rank + step % 3) / 16


def mean_of(step):
    return widened(gradient_of(0, step) + gradient_of(1, step)) / 2


def build(wrapper, **options):
    model = Linear()
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE, momentum=0.5)
    if wrapper.endswith("Optimizer"):
        optimizer = (ShardedOptimizer if "Sharded" in wrapper else hvd.DistributedOptimizer)(
            optimizer, model.named_parameters()
        )
    assert mixed_precision(model, optimizer, **options) == (model, optimizer)
    if wrapper == "wrapped afterwards":
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    if wrapper == "DDP":
        return DistributedDataParallel(model, gradient_as_bucket_view=True), optimizer
    return model, optimizer


def assert_applied(model, optimizer, gradients):
    weight, velocity = np.ones(COUNT), np.zeros(COUNT)
    for gradient in gradients:
        velocity = 0.5 * velocity + gradient
        weight -= RATE * velocity
    master = optimizer.state_dict()["mixed_precision"]["weights"][0]
    np.testing.assert_allclose(widened(master), weight, 0, 5e-7)
    assert torch.equal(next(model.parameters()), master.half())
    assert optimizer.state_dict()["state"][0]["momentum_buffer"].dtype is torch.float32


def clipped(gradient, limit):
    return gradient * min(1, limit / np.linalg.norm(gradient))


@pytest.fixture
def run(pools):
    def run(function, **variables):
        return run_in_group(pools[TWO_RANKS].configure(**variables), "gloo", function, **variables)

    return run


@pytest.mark.parametrize("clips", [None, "the model's", "the masters"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.recent_torch
def test_a_grad_scaler_loop_stays_as_it_is(run, wrapper, clips):
    def train():
        (model, optimizer), scaler = (
            build(wrapper, max_loss_scale=2**12),
            torch.amp.GradScaler("cpu"),
        )
        for step in range(12):
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            overflows = (step, hvd.rank()) == (4, 1)
            with torch.autocast("cpu", torch.float16):
                loss = model(gradient_of(hvd.rank(), step) + 100 * overflows)
            scaler.scale(loss).backward()
            if clips:
                scaler.unscale_(optimizer)
                chosen = master_params(optimizer) if "masters" in clips else model.parameters()
                nn.utils.clip_grad_norm_(chosen, 0.5)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2**11
        means = [mean_of(step) for step in range(12) if step != 4]
        assert_applied(model, optimizer, [clipped(each, 0.5) for each in means] if clips else means)

    run(train, PERSEUS_ALLREDUCE_NANCHECK="1")


@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_its_own_scales(run, wrapper, clips):
    def train():
        model, optimizer = build(wrapper, num_losses=2, min_loss_scale=2**11, max_loss_scale=2**12)
        for step in range(8):
            optimizer.zero_grad()
            overflows = (step, hvd.rank()) in ((2, 1), (3, 0))
            for loss_id in range(1 + (step > 3)):
                loss = model(gradient_of(hvd.rank(), step) + 100 * overflows)
                optimizer.scale_loss(loss, loss_id).backward()
            if clips:
                nn.utils.clip_grad_norm_(master_params(optimizer), 0.5)
            optimizer.step()
        assert [float(optimizer.scale_loss(torch.ones(()), each)) for each in (0, 1)] == [
            2**11,
            2**12,
        ]
        means = [mean_of(step) * (1 + (step > 3)) for step in range(8) if step not in (2, 3)]
        assert_applied(model, optimizer, [clipped(each, 0.5) for each in means] if clips else means)

    run(train, PERSEUS_ALLREDUCE_NANCHECK="1")


def steps(model, optimizer, numbers):
    for step in numbers:
        optimizer.zero_grad()
        optimizer.scale_loss(model(gradient_of(hvd.rank(), step))).backward()
        optimizer.step()


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_accumulation_and_the_fused_update(run, wrapper):
    def train():
        model, optimizer = build(wrapper, loss_scale=128)
        steps(model, optimizer, range(6))
        assert_applied(model, optimizer, [(mean_of(n) + mean_of(n + 1)) / 2 for n in (0, 2, 4)])

    run(train, PERSEUS_ACCUMULATE_N_STEPS="2", AIAK_FUSED_OPTIMIZER="1")


@pytest.mark.parametrize("kind", ["2 ranks"])
@pytest.mark.parametrize("wrapper", ["DistributedOptimizer", "ShardedOptimizer"])
def test_a_checkpoint_keeps_the_masters(run, wrapper, kind):
    def train():
        model, optimizer = build("ShardedOptimizer", loss_scale=128)
        steps(model, optimizer, range(3))
        saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        torch.optim.SGD(Linear().parameters(), lr=1).load_state_dict(saved[1])
        model, optimizer = build(wrapper, loss_scale=128)
        if hvd.rank() == 0:
            model.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
        hvd.broadcast_parameters(model.state_dict(), 0)
        hvd.broadcast_optimizer_state(optimizer, 0)
        steps(model, optimizer, range(3, 6))
        assert_applied(model, optimizer, map(mean_of, range(6)))

    run(train)


@pytest.mark.parametrize("wrapper", ["DistributedOptimizer", "ShardedOptimizer"])
@pytest.mark.recent_torch
def test_ranks_that_make_different_passes_agree_on_scale_and_overflow(run, wrapper):
    def train():
        model, optimizer = build(wrapper, loss_scale=128)
        loss = model(gradient_of(0, 0))
        hvd.rank() or optimizer.scale_loss(loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        optimizer.backward_passes_per_step, scaler = 2, torch.amp.GradScaler("cpu")
        scaler.scale(model(gradient_of(0, 0) + 1000 * hvd.rank())).backward()
        scaler.step(optimizer)
        assert_applied(model, optimizer, [widened(gradient_of(0, 0)) / 2])

    run(train)


def test_one_scaled_loss_serves_two_optimizers():
    (first, one), (second, other) = (build("alone", loss_scale=128) for _ in range(2))
    gradient = gradient_of(0, 0)
    one.scale_loss(first(gradient) + second(gradient)).backward()
    second(gradient).backward()
    one.step()
    other.step()
    assert_applied(first, one, [widened(gradient)])
    assert_applied(second, other, [2 * widened(gradient)])


def test_containers_are_cast_and_frequencies_are_not():
    @dataclasses.dataclass(frozen=True)
    class Output:
        values: tuple

    class Model(Linear):
        def forward(self, batch, notes):
            notes["type"] = batch["x"].dtype
            return Output((batch["x"] * self.weight,))

    model, notes, batch = Model(), {}, collections.UserDict(x=torch.ones(COUNT))
    model.register_buffer("inv_freq", torch.ones(1))
    mixed_precision(model, torch.optim.SGD(model.parameters(), lr=1))
    assert model(batch, notes=notes).values[0].dtype is batch["x"].dtype is model.inv_freq.dtype
    assert notes == {"type": torch.float16}


def test_the_stored_form_of_masters():
    model, optimizer = build("alone")
    saved = {"weights": {0: torch.full((COUNT,), 1.0001)}, "scales": [(512.0, 7)]}
    optimizer.load_state_dict({**optimizer.state_dict(), "mixed_precision": saved})
    torch.testing.assert_close(optimizer.state_dict()["mixed_precision"], saved, rtol=0, atol=0)
    assert optimizer.scale_loss(model(torch.ones(COUNT))) == 512 * COUNT


def test_weights_that_the_program_sets_stand():
    model, optimizer = build("alone", loss_scale=1)
    for _ in range(2):
        model.weight.data[0] = 3
        optimizer.zero_grad()
        optimizer.scale_loss(model(torch.ones(COUNT))).backward()
        optimizer.step()
        model.weight.data[1] = 5
    master = next(master_params(optimizer))
    assert master[1:3].tolist() == pytest.approx([5 - 1.5 * RATE, 1 - 2.5 * RATE], abs=1e-6)


@pytest.mark.parametrize("keeps", [True, False])
def test_the_model_takes_and_gives_fp32(keeps):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    inputs, optimizer = torch.randn(8, 3), torch.optim.Adam(model.parameters())
    expected = copy.deepcopy(model)(inputs)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    mixed_precision(model, optimizer, torch.bfloat16, keep_batchnorm_fp32=keeps)
    norm = torch.float32 if keeps else torch.bfloat16
    assert [each.weight.dtype for each in model] == [torch.bfloat16, norm, torch.bfloat16]
    assert model[1].running_var.dtype is norm
    torch.testing.assert_close(
        pickle.loads(pickle.dumps(model))(inputs), expected, rtol=0, atol=0.1
    )
    with np.testing.assert_no_warnings():
        assert optimizer.step(lambda: model(inputs).square().sum().backward() or 7) == 7
        scheduler.step()
    assert len(optimizer.state) == 6


def test_bad_input_changes_nothing():
    model = Linear()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    for options in (
        {"dtype": torch.float32},
        {"loss_scale": "auto"},
        {"loss_scale": 0},
        {"num_losses": 0},
        {"min_loss_scale": 2**25},
    ):
        with pytest.raises(ValueError, match=f"{next(iter(options))} is "):
            mixed_precision(model, optimizer, **options)
    assert model.weight.dtype is torch.float32
    mixed_precision(model, optimizer)
    with pytest.raises(ValueError, match="loss_id is 1, but num_losses is 1"):
        optimizer.scale_loss(torch.ones(()), 1)
    model(torch.ones(COUNT)).backward()
    with pytest.warns(UserWarning, match="is not scaled"):
        optimizer.step()
