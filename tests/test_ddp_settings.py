"""The variables steer DDP as they steer DistributedOptimizer. Expected values are NumPy's."""

import contextlib
import math

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as Ddp

from perseus.errors import NonFiniteGradientError, SettingsError
from support.feed import Feed, assert_all_close, gradients_at
from support.groups import in_group, raises, run_in_group
from support.jobs import TCP_HOSTS, THREE_RANKS, TWO_RANKS
from support.pool import environment
from support.reference import widened
from support.training import network

SHAPES = [(40, 30), (7,), (20, 30)]
ACCUMULATING = {"PERSEUS_ACCUMULATE_N_STEPS": "3"}
DOWNSAMPLING = {"PERSEUS_DOWNSAMPLE_N_ELEMENTS": "2"}
CHECKING = {"PERSEUS_ALLREDUCE_NANCHECK": "1"}
POWER_SGD = {"AIAK_POWERSGD_COMPRESSION": "1", "AIAK_START_COMPRESS_ITER": "2"}


class Given(nn.ParameterList):
    def forward(self, gradients):
        """A gradient of None leaves its parameter unused."""
        own = [(p, g[dist.get_rank()]) for p, g in zip(self, gradients) if g is not None]
        return sum((p * torch.from_numpy(g).float()).sum() for p, g in own)

    __call__ = nn.Module.__call__


class DdpFeed(Feed):
    def __init__(self, **options):
        self.shapes = SHAPES
        self.model = Given(torch.zeros(shape) for shape in SHAPES)
        self.loss = Ddp(self.model, bucket_cap_mb=1e-3, **options)
        self.optimizer = torch.optim.SGD(self.model, lr=1)


def mean_sum(steps):
    return [sum(gradients_at(step, SHAPES)[i].mean(0) for step in steps) for i in range(3)]


def scaled(arrays, factor):
    return [each * factor for each in arrays]


@pytest.fixture
def job(pools):
    return pools[TWO_RANKS].configure()


@pytest.mark.parametrize(
    ("shape", "variables", "half", "scale"),
    [
        (TWO_RANKS, {"PERSEUS_ALLREDUCE_DTYPE": "0"}, torch.float16, 10),
        (
            TWO_RANKS,
            {"PERSEUS_ALLREDUCE_DTYPE": "0", "PERSEUS_ALLREDUCE_GRADIENT_SCALE": "3"},
            torch.float16,
            3,
        ),
        (TWO_RANKS, {"AIAK_FP16_COMPRESSION": "2"}, torch.bfloat16, 1),
    ],
    ids=["2 ranks, FP16", "scale", "BF16"],
)
def test_wire_formats(pools, shape, variables, half, scale):
    def rounded(array):
        return widened(torch.from_numpy(array).float().to(half))

    def check():
        for step, found in enumerate(DdpFeed().train(range(3))):
            sums = [rounded(rounded(scale * each).sum(0)) for each in gradients_at(step, SHAPES)]
            assert_all_close(found, scaled(sums, 1 / scale / 2), 1e-6)

    run_in_group(pools[shape].configure(), "gloo", check, **variables)


def test_by_default_16_bits_travel_between_hosts(pools):
    def check():
        feed = DdpFeed()
        found = feed.train(range(3))[-1]
        assert_all_close(found, mean_sum([2]), 2e-3)
        assert np.abs(found[0] - mean_sum([2])[0]).max() > 1e-5
        return feed.bits

    job = pools[TCP_HOSTS].configure(PERSEUS_ALLREDUCE_DTYPE="1")
    before = len(job.printed())
    assert len(set(run_in_group(job, "gloo", check))) == 1
    printed = job.printed()[before:]
    assert "4 ranks on 3 hosts; transport shared memory and TCP, two levels" in printed


@pytest.mark.parametrize("as_view", [False, True], ids=["2 ranks", "as view"])
@in_group("gloo", **ACCUMULATING)
def test_accumulation(job, as_view):
    feed = DdpFeed(gradient_as_bucket_view=as_view)
    for step in range(7):
        feed.train([step])
        assert_all_close(feed.applied, scaled(mean_sum(range((step + 1) // 3 * 3)), 1 / 3))


@pytest.mark.parametrize("as_view", [False, True])
@pytest.mark.parametrize("syncs", [False, True])
@in_group("gloo", **ACCUMULATING)
def test_accumulation_of_steps_with_two_passes(job, as_view, syncs):
    feed = DdpFeed(gradient_as_bucket_view=as_view)
    for step in range(6):
        feed.loss(gradients_at(99, SHAPES)).backward()  # which is thrown away
        feed.optimizer.zero_grad(set_to_none=step % 2 == 0)
        with contextlib.nullcontext() if syncs else feed.loss.no_sync():
            feed.loss(gradients_at(2 * step, SHAPES)).backward()
        feed.optimizer.step(
            lambda step=step: feed.loss(gradients_at(2 * step + 1, SHAPES)).backward()
        )
        feed.optimizer.zero_grad()
    assert_all_close(feed.applied, scaled(mean_sum(range(12)), 1 / 3))


@in_group("gloo", **ACCUMULATING)
@pytest.mark.recent_torch
def test_accumulation_with_two_optimizers_and_a_changing_loss_scale(job):
    feed, scaler = DdpFeed(), torch.amp.GradScaler("cpu", growth_interval=1)
    optimizers = [torch.optim.SGD(part, lr=1) for part in (feed.model[:1], feed.model[1:])]
    for step in (0, 1, None, 2, 3, 4, None, 5):
        gradients = gradients_at(step or 0, SHAPES)
        for each in gradients if step is None else ():
            each[1] = math.inf
        feed.model.zero_grad()
        scaler.scale(feed.loss(gradients)).backward()
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
    assert_all_close(feed.applied, scaled(mean_sum(range(6)), 1 / 3))


@pytest.mark.parametrize("as_view", [False, True])
@pytest.mark.parametrize("variables", [ACCUMULATING, DOWNSAMPLING], ids=["held", "downsampled"])
def test_what_waits_reaches_a_parameter_that_is_no_longer_used(job, variables, as_view):
    def check():
        feed = DdpFeed(find_unused_parameters=True, gradient_as_bucket_view=as_view)
        for step in range(6):
            gradients = gradients_at(step, SHAPES)
            feed.step([None if step else gradients[0], *gradients[1:]])
        share = 1 / 3 if variables == ACCUMULATING else 1
        assert_all_close(feed.applied[:1], scaled(mean_sum([0])[:1], share))

    run_in_group(job, "gloo", check, **variables)


def step_by_hand(feed, step):
    feed.model.zero_grad()
    feed.loss(gradients_at(step, SHAPES)).backward()
    for parameter in feed.model:
        parameter.data -= parameter.grad


@pytest.mark.parametrize("by_hand", [False, True])
@in_group("gloo", **DOWNSAMPLING)
def test_downsampling(job, by_hand):
    feed = DdpFeed()
    for step in range(5):
        step_by_hand(feed, step) if by_hand else feed.train([step])
    for found, newest, behind in zip(feed.applied, mean_sum(range(5)), mean_sum(range(4))):
        half = found.size // 2
        assert_all_close([found.ravel()[:half]], [newest.ravel()[:half]])
        assert_all_close([found.ravel()[half:]], [behind.ravel()[half:]])


@in_group("gloo", **ACCUMULATING)
def test_accumulation_refuses_updates_by_hand(job):
    feed = DdpFeed()
    step_by_hand(feed, 0)
    with raises(SettingsError, "PERSEUS_ACCUMULATE_N_STEPS needs a torch.optim optimizer"):
        step_by_hand(feed, 1)


@pytest.mark.parametrize("variables", [ACCUMULATING, DOWNSAMPLING], ids=["held", "downsampled"])
def test_ranks_that_have_joined_lose_and_repeat_nothing(job, variables):
    counts = [(2, 5), (4, 1), (3, 3)]

    def check():
        feed = DdpFeed()
        for epoch, by_rank in enumerate(counts):
            with feed.loss.join():
                feed.train(range(10 * epoch, 10 * epoch + by_rank[dist.get_rank()]))
        for _ in range(3):
            feed.step(scaled(gradients_at(0, SHAPES), 0))
        parts = [
            gradients_at(10 * epoch + step, SHAPES)[0][rank] / 2
            for epoch, by_rank in enumerate(counts)
            for rank, count in enumerate(by_rank)
            for step in range(count)
        ]
        assert_all_close(feed.applied[:1], [sum(parts) / (3 if variables == ACCUMULATING else 1)])

    run_in_group(job, "gloo", check, **variables)


@pytest.mark.parametrize(
    "variables",
    [
        POWER_SGD,
        {"PERSEUS_OFFLINE_NEG": "1"},
        {"PERSEUS_ALLREDUCE_DTYPE": "0", "PERSEUS_ALLREDUCE_GRADIENT_SCALE": "auto"},
    ],
    ids=["PowerSGD", "replay", "automatic scale"],
)
def test_other_settings_give_what_they_give_an_optimizer(pools, variables):
    def train(feed):
        feed.train(range(9))
        return feed.applied

    job = pools[THREE_RANKS].configure(**variables)
    expected = job.run(lambda: train(Feed(SHAPES)))
    before = len(job.printed())
    found = run_in_group(job, "gloo", lambda: train(DdpFeed()), **variables)
    assert ("DDP model 1: replaying" in job.printed()[before:]) == (
        "PERSEUS_OFFLINE_NEG" in variables
    )
    for each in found:
        assert_all_close(each, found[0], 0)
        assert_all_close(each, expected[0], 1e-4)


def spoiled(step, rank):
    gradients = gradients_at(step, SHAPES)
    gradients[1][rank, 3] = math.nan
    return gradients


@pytest.mark.parametrize(
    "backend", ["gloo", pytest.param("perseus", marks=pytest.mark.recent_torch)]
)
def test_the_nan_check_names_the_parameter_and_the_global_rank(pools, backend):
    def check():
        group = dist.new_group([1, 2])
        if dist.get_rank() == 0:
            return
        feed = DdpFeed(process_group=group)
        for culprit in (2, 1):
            feed.train([0])
            before = feed.bits
            feed.loss(spoiled(1, culprit)).backward()
            feed.loss(gradients_at(2, SHAPES)).backward()
            with pytest.raises(NonFiniteGradientError) as error:
                feed.optimizer.step()
            assert str(error.value).splitlines()[1:] == [f"  '1', from rank {culprit}"]
            assert feed.bits == before

    run_in_group(pools[THREE_RANKS].configure(), backend, check, **CHECKING)


@pytest.mark.parametrize("fused", [False, True])
@in_group("gloo", **CHECKING)
@pytest.mark.recent_torch
def test_the_nan_check_passes_a_step_that_the_scaler_skips(job, fused):
    feed, scaler = DdpFeed(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(feed.model, lr=1, fused=fused)
    for gradients in (spoiled(0, 1), gradients_at(1, SHAPES)):
        optimizer.zero_grad()
        scaler.scale(feed.loss(gradients)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_all_close(feed.applied, mean_sum([1]))


@in_group("gloo", **CHECKING)
def test_the_nan_check_stops_updates_by_hand_a_step_late(job):
    feed = DdpFeed()
    feed.loss(spoiled(0, 1)).backward()
    feed.model[1].data -= feed.model[1].grad
    with raises(NonFiniteGradientError, "'1', from rank 1"):
        step_by_hand(feed, 1)


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"PERSEUS_ALLREDUCE_STREAMS": "13"}, "rank 1 on host"),
        ({"PERSEUS_USE_DDP_LAUNCHER": "maybe"}, "PERSEUS_USE_DDP_LAUNCHER is 'maybe'"),
        ({"PERSEUS_ALLREDUCE_DTYPE": "0"}, "PERSEUS_ALLREDUCE_DTYPE must be the same on all ranks"),
    ],
)
@in_group("gloo")
def test_one_ranks_bad_setting_fails_on_all(job, variables, words):
    with environment(variables if dist.get_rank() else {}), raises(SettingsError, words):
        Ddp(network())
    DdpFeed().train([0])
