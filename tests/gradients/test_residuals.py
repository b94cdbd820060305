"""What accumulation, downsampling and PowerSGD must all withstand.

Each test compares a disturbed run with a calm one, which those features' own tests hold to NumPy.
"""

import numpy as np
import pytest
import torch
from torch import nn

import perseus.torch.horovod as hvd
from perseus.errors import SettingsError
from support import gpu
from support.feed import Feed, assert_all_close, gradients_at
from support.jobs import TCP_HOSTS, TWO_RANKS
from support.pool import on_every_rank

ACCUMULATION = {"PERSEUS_ACCUMULATE_N_STEPS": "3"}
DOWNSAMPLING = {"PERSEUS_DOWNSAMPLE_N_ELEMENTS": "4", "PERSEUS_GRADIENT_MOMENTUM": "0.9"}
PLAIN = {"AIAK_POWERSGD_COMPRESSION": "1", "AIAK_START_COMPRESS_ITER": "1"}
BATCHED = {**PLAIN, "AIAK_POWERSGD_COMPRESSION": "2"}
KINDS = {
    "2 ranks, accumulation": ACCUMULATION,
    "2 ranks, downsampling": DOWNSAMPLING,
    "2 ranks, PowerSGD": PLAIN,
    "2 ranks, accumulation and batched PowerSGD": {**ACCUMULATION, **BATCHED},
    "GPU, accumulation and downsampling": {**ACCUMULATION, **DOWNSAMPLING, **gpu.variables()},
}
SHAPES = [(20, 16), (16,), (18, 16)]
STEPS = range(12)


@pytest.fixture(scope="module", params=KINDS)
def kind_of_job(request):
    exact = {"PERSEUS_ALLREDUCE_DTYPE": "1", "PERSEUS_ALLREDUCE_NANCHECK": "1"}
    return TWO_RANKS, {**exact, **KINDS[request.param]}


def assert_as_if_calm(feed):
    calm = Feed(SHAPES)
    calm.train(STEPS)
    assert np.abs(calm.applied[0]).max() > 0.1
    assert_all_close(feed.applied, calm.applied, 1e-4)


def spoiled(step):
    """On one rank, and in one element, whether or not it is that one's turn."""
    gradients = gradients_at(50 + step, SHAPES)
    gradients[2][1, -1, -1] = (np.nan, np.inf)[step % 2]
    return gradients


@on_every_rank
def test_a_step_that_the_nan_check_stops_leaves_no_trace():
    feed = Feed(SHAPES)
    for step in STEPS:
        with pytest.raises(hvd.NonFiniteGradientError, match="'2', from rank 1"):
            feed.step(spoiled(step))
        feed.train([step])
    assert_as_if_calm(feed)


@pytest.mark.parametrize("set_to_none", [True, False])
@on_every_rank
def test_a_pass_whose_gradients_are_thrown_away_leaves_no_trace(set_to_none):
    feed = Feed(SHAPES)
    for step in STEPS:
        for gradients in (gradients_at(50 + step, SHAPES), gradients_at(step, SHAPES)):
            feed.model.zero_grad(set_to_none)
            feed.loss(gradients).backward()
        feed.optimizer.step()
    assert_as_if_calm(feed)


@pytest.mark.parametrize("way", ["one is None", "all are zero"])
@on_every_rank
def test_gradients_that_are_dropped_before_the_step_do_not_come_later(way):
    feed = Feed(SHAPES)
    for step in range(6):
        feed.optimizer.zero_grad()
        feed.loss(gradients_at(step, SHAPES)).backward()
        if way == "one is None":
            feed.model[0].grad = None
        else:
            feed.model.zero_grad(set_to_none=False)
        feed.optimizer.step()
    for _ in range(3):
        feed.step([np.zeros((2, 1))] * 3)
    assert not feed.applied[0].any()


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@on_every_rank
def test_autograd_grad_leaves_the_gradients_alone(op):
    feed = Feed(SHAPES, op=op)
    for step in range(3):
        feed.optimizer.zero_grad()
        feed.loss(gradients_at(step, SHAPES)).backward()
        before = feed.model[0].grad.clone()
        torch.autograd.grad(feed.loss(gradients_at(step, SHAPES)), [feed.model[0]])
        assert torch.equal(feed.model[0].grad, before)
        feed.optimizer.step()


if hasattr(torch.amp, "GradScaler"):

    @on_every_rank
    def test_scaled_gradients_that_are_set_by_hand_for_a_fused_optimizer():
        feed = Feed(SHAPES, fused=True)
        scaler = torch.amp.GradScaler(feed.model[0].device.type, 4.0, growth_interval=1)
        for step in STEPS:
            loss = scaler.scale(feed.loss(gradients_at(step, SHAPES)))
            for parameter, grad in zip(feed.model, torch.autograd.grad(loss, list(feed.model))):
                parameter.grad = grad
            scaler.step(feed.optimizer)
            scaler.update()
        assert_as_if_calm(feed)

    @pytest.mark.parametrize("way", ["plain", "fused", "reduced only in step()"])
    @on_every_rank
    def test_a_grad_scaler_that_grows_and_overflows(way):
        passes = 2 if way == "reduced only in step()" else 1
        feed = Feed(SHAPES, fused=way == "fused", backward_passes_per_step=passes)
        device = feed.model[0].device.type
        scaler = torch.amp.GradScaler(device, 64.0, growth_factor=3.0, growth_interval=1)
        for step in STEPS:
            overflows = [spoiled(step)] if step % 4 == 1 and passes == 1 else []
            for gradients in (*overflows, gradients_at(step, SHAPES)):
                feed.model.zero_grad()
                scaler.scale(feed.loss(gradients)).backward()
                scaler.step(feed.optimizer)
                scaler.update()
        assert scaler.get_scale() == 64 * 3**12 / (8 if passes == 1 else 1)
        assert_as_if_calm(feed)


@on_every_rank
def test_a_loss_scale_of_the_programs_own():
    feed = Feed(SHAPES)
    for step in STEPS:
        scale = 10.0 ** (step % 5)
        hvd.set_loss_scale(scale)
        feed.optimizer.zero_grad()
        (feed.loss(gradients_at(step, SHAPES)) * scale).backward()
        for parameter in feed.model:
            parameter.grad /= scale
        feed.optimizer.step()
    hvd.set_loss_scale(1)
    assert_as_if_calm(feed)
    with pytest.raises(ValueError, match="loss scale is 0"):
        hvd.set_loss_scale(0)


@on_every_rank
def test_ranks_are_in_step_again_after_a_join():
    feed = Feed(SHAPES)
    feed.train(range(2 + 5 * hvd.rank()))
    hvd.join()
    hvd.broadcast_parameters(feed.model.state_dict(), root_rank=1)
    before = feed.bits
    feed.train(range(7))
    assert before != feed.bits and len(set(hvd.allgather_object(feed.bits))) == 1


@on_every_rank
def test_a_parameter_in_two_optimizers_is_refused():
    feed = Feed(SHAPES)
    second = hvd.DistributedOptimizer(torch.optim.SGD([feed.model[1]], lr=1))
    with pytest.raises(SettingsError, match=r"cannot go with a parameter in two optimizers.*'1'"):
        feed.optimizer.step()
    assert second.param_groups


class OwnCompressor(hvd.Compression.none):
    pass


@pytest.mark.parametrize(
    ("variables", "options", "complaint"),
    [
        (ACCUMULATION, {"op": hvd.Adasum}, "N_STEPS cannot go with op=Adasum"),
        ({"PERSEUS_OFFLINE_NEG": "1"}, {"op": hvd.Adasum}, "NEG cannot go with op=Adasum"),
        (DOWNSAMPLING, {"op": hvd.Max}, "N_ELEMENTS cannot go with op=Max"),
        (PLAIN, {"compression": OwnCompressor}, "COMPRESSION cannot go with a compressor"),
    ],
)
def test_an_optimizer_that_cannot_follow_a_variable_is_refused(
    pools, variables, options, complaint
):
    def wrap():
        with pytest.raises(SettingsError, match=complaint):
            hvd.DistributedOptimizer(torch.optim.SGD([nn.Parameter(torch.ones(1))], 1), **options)

    pools[TWO_RANKS].configure(**variables).run(wrap)


@pytest.mark.parametrize("seed", range(8))
def test_ranks_stay_bit_identical_under_random_settings(pools, seed):
    def train():
        feed = Feed([(300, 1000), (17,), (290, 1000), (40, 30)])
        feed.train(range(10))
        assert all(np.isfinite(each).all() and each.any() for each in feed.applied)
        return feed.bits

    choices = [
        [{}, ACCUMULATION],
        [{}, DOWNSAMPLING, PLAIN, {**BATCHED, "AIAK_MATRIX_APPROXIMATION_RANK": "4"}],
        [{}, {"AIAK_FP16_COMPRESSION": "2"}, {"PERSEUS_ALLREDUCE_GRADIENT_SCALE": "auto"}],
        [{}, {"PERSEUS_OFFLINE_NEG": "1"}],
        [{}, {"PERSEUS_ALLREDUCE_MODE": "0"}, {"PERSEUS_ALLREDUCE_DTYPE": "0"}],
    ]
    dice, variables = np.random.default_rng(seed), {}
    for options in choices:
        variables.update(options[dice.integers(len(options))])
    assert len(set(pools[TCP_HOSTS].configure(**variables).run(train))) == 1, variables
