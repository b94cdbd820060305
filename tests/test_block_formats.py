"""Gradients in blocks of 16, 8 and 4 bits, against NumPy in float64."""

import re
import time

import numpy as np
import pytest
import torch
from torch import nn

import perseus
import perseus.torch.horovod as hvd
from perseus.errors import NonFiniteGradientError
from perseus.torch.optim import ShardedOptimizer
from support import gpu
from support.blocks import assert_within_blocks, with_16_bits
from support.feed import Feed, reduced
from support.groups import run_in_group
from support.jobs import FOUR_RANKS, MPI_HOSTS, TCP_HOSTS, THREE_RANKS, TWO_RANKS, on_hosts
from support.reference import all_values, bits, values, widened

KINDS = {
    "2 hosts": on_hosts(0, 1),
    "3 hosts, flat": on_hosts(0, 1, 2),
    "TCP, two levels": (TCP_HOSTS, {}),
    "MPI, two levels": (MPI_HOSTS, {}),
    "GPU, NCCL, 2 hosts": (TWO_RANKS, gpu.variables(hosts=[0, 1], seed=1)),
    "GPU, NCCL, 3 hosts": (THREE_RANKS, gpu.variables(hosts=[0, 1, 2], seed=2, lazy=1)),
    "GPU, NCCL, 2 x 2": (FOUR_RANKS, gpu.variables(hosts=[0, 1, 0, 1], seed=3)),
    "GPU, NCCL, uneven hosts": (FOUR_RANKS, gpu.variables(hosts=[0, 1, 1, 2], seed=4)),
    "GPU, CPU-Reduce": (THREE_RANKS, gpu.variables(False, hosts=[0, 0, 1], seed=5)),
}
SHAPES = [(1,), (33,), (5, 7), (0,), (64,), (70_001,), (31,)]


@pytest.fixture(scope="module", params=KINDS)
def kind_of_hosts(request):
    return KINDS[request.param]


@pytest.fixture(scope="module", params=[16, 8, 4])
def width(request):
    return request.param


@pytest.fixture
def job(pools, kind_of_hosts, width):
    """16 bits are the default."""
    shape, variables = kind_of_hosts
    return pools[shape].configure(PERSEUS_WIRE_BITS="" if width == 16 else str(width), **variables)


def of_all_sizes(seed):
    """Neighbours in a bucket lie up to 60 orders of magnitude apart."""
    exponents = np.random.default_rng(seed).integers(-30, 31, len(SHAPES))
    return [
        (all_values(hvd.size(), shape, seed=seed) * 10.0**exponent).astype(np.float32)
        for shape, exponent in zip(SHAPES, exponents)
    ]


def test_tensors_of_any_size_are_rounded_alike_on_all_ranks(job, width):
    def reduce():
        feed = Feed(SHAPES)
        for seed in range(3):
            gradients = of_all_sizes(seed)
            found = feed.step(gradients)
            for result, everyone in zip(found, gradients):
                assert_within_blocks(result, everyone, width)
            exact = gradients[5].astype(np.float64).mean(0)
            assert np.abs(found[5] - exact).max() > 2.0 ** (-width - 1) * np.abs(exact).mean()
        return feed.bits

    assert len(set(job.run(reduce))) == 1


def test_what_is_not_finite_arrives_and_the_largest_float_stays_finite(job, width):
    def reduce():
        everyone = all_values(hvd.size(), (200,))
        everyone[1, [0, 1, 199]] = np.nan, -np.inf, np.inf
        everyone[0, 100] = np.finfo(np.float32).max
        (found,) = reduced(torch.from_numpy(everyone[hvd.rank()]).float())
        assert (~found.isfinite()).nonzero().flatten().tolist() == [0, 1, 199]
        assert width < 16 or (found[1], found[199]) == (-np.inf, np.inf)
        everyone[:, [0, 1, 199]] = 0
        assert_within_blocks(widened(found.nan_to_num(0, 0, 0)), everyone, width)

    job.run(reduce)


def test_the_loss_scale_changes_no_bit(job):
    def reduce():
        own = values(hvd.rank(), (999,))
        return {bits(reduced(own * 2.0**n)[0] * 2.0**-n) for n in (0, -70, 16, 90)}

    assert [len(each) for each in job.run(reduce)] == [1] * job.size


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.complex64, torch.float64])
def test_other_types(job, width, dtype):
    def reduce():
        (found,) = reduced(values(hvd.rank(), (999,), dtype))
        error = np.abs(widened(found) - all_values(hvd.size(), (999,), dtype).mean(0)).max()
        if dtype is torch.float64:
            assert error < 1e-15
        else:
            least = 0 if width == 16 else 2.0**-width
            assert least < error < 10 * (2.0 ** (1 - min(width, 11)) + torch.finfo(dtype).eps)
        return bits(found)

    assert len(set(job.run(reduce))) == 1


def test_a_sharded_optimizer_gets_its_shards_in_blocks(job, width):
    def train():
        model = nn.ParameterList(torch.zeros(shape) for shape in SHAPES)
        optimizer = ShardedOptimizer(torch.optim.SGD(model, lr=1), model.named_parameters())
        gradients = of_all_sizes(0)
        gradients[5] = all_values(hvd.size(), SHAPES[5]).astype(np.float32)  # its norm must fit
        torch.autograd.backward(list(model), [torch.from_numpy(x[hvd.rank()]) for x in gradients])
        optimizer.step()
        for weight, everyone in zip(model, gradients):
            assert_within_blocks(-widened(weight), everyone, width, reach=64)
        assert np.abs(widened(model[5]) + gradients[5].mean(0)).max() > 2.0 ** (-width - 1)
        return b"".join(map(bits, model))

    assert len(set(job.run(train))) == 1


@pytest.mark.parametrize("kind", ["2 hosts", "TCP, two levels", "GPU, NCCL, 3 hosts"])
@pytest.mark.parametrize("narrow", [8, 4])
def test_rounding_is_unbiased(pools, kind, narrow):
    def reduce():
        everyone, steps = all_values(hvd.size(), (32, 32)), 100
        everyone[:, :, 1::2] = 0.002  # far below a step, and alike on all ranks
        own = torch.from_numpy(everyone[hvd.rank()]).float()
        errors = widened(torch.stack(reduced(*[own] * steps))) - everyone.mean(0)
        # Errors that are independent shrink by the root of their number. A bias would stay.
        assert errors.mean(0).std() < 1.25 * errors.std() / steps**0.5
        small = errors[:, :, 1::2].mean(2)
        assert abs(small.mean()) < 4 * small.std() / small.size**0.5

    shape, variables = KINDS[kind]
    pools[shape].configure(PERSEUS_WIRE_BITS=str(narrow), **variables).run(reduce)


def test_between_two_hosts_the_default_is_one_rounding_of_each_gradient(pools):
    def reduce():
        everyone = (all_values(2, (999,)) * np.logspace(-35, 35, 999)).astype(np.float32)
        (found,) = reduced(torch.from_numpy(everyone[hvd.rank()]))
        expected = np.mean([with_16_bits(each) for each in everyone], 0)
        np.testing.assert_array_equal(found, expected.astype(np.float32))

    shape, variables = on_hosts(0, 1)
    pools[shape].configure(**variables).run(reduce)


@pytest.mark.parametrize("hosts", [(0, 1), (0, 1, 2)])
@pytest.mark.parametrize("asked", ["16", "8", "4"])
def test_the_bits_depend_neither_on_buckets_nor_on_the_GPU(pools, hosts, asked):
    def train():
        feed = Feed([*SHAPES, (300_000,)])
        feed.train(range(2))
        return feed.bits

    shape, host = on_hosts(*hosts)
    ways = [host, {**host, "PERSEUS_ALLREDUCE_FUSION": "128", "PERSEUS_ALLREDUCE_STREAMS": "12"}]
    ways += [gpu.variables(nccl, hosts=list(hosts)) for nccl in (True, False)]
    results = [pools[shape].configure(PERSEUS_WIRE_BITS=asked, **x).run(train)[0] for x in ways]
    assert [each == results[0] for each in results] == [True] * 4


def test_tiny_gradients_train_under_adam(pools):
    def train(is_distributed):
        table = nn.Parameter(torch.zeros(2048))
        optimizer = torch.optim.Adam([table], lr=0.01, eps=1e-30)
        if is_distributed:
            optimizer = hvd.DistributedOptimizer(optimizer)
        for step in range(10):
            aims = torch.from_numpy(all_values(2, (2048,), seed=step)).float() / 9 + 1
            losses = (table - (aims[hvd.rank()] if is_distributed else aims)).square()
            optimizer.zero_grad()
            (losses * torch.logspace(-12, 0, 2048)).mean().backward()
            optimizer.step()
        return table.detach()

    shape, variables = on_hosts(0, 1)
    job = pools[shape].configure(**variables)
    job.run(lambda: torch.testing.assert_close(train(True), train(False), atol=1e-4, rtol=0))


@pytest.mark.parametrize("variables", [{}, {"PERSEUS_DOWNSAMPLE_N_ELEMENTS": "2"}])
def test_the_nan_check_names_only_the_culprit(pools, variables):
    def train():
        gradients = of_all_sizes(0)
        gradients[2][1, 0, 0] = np.inf
        with pytest.raises(NonFiniteGradientError, match=r"of:\n  '2', from rank 1$"):
            Feed(SHAPES).step(gradients)

    variables = {"PERSEUS_WIRE_BITS": "4", "PERSEUS_ALLREDUCE_NANCHECK": "1", **variables}
    pools[TCP_HOSTS].configure(**variables).run(train)


def test_a_rank_that_has_joined_rounds_its_slice_without_bias(pools):
    def reduce():
        if hvd.rank() < 2:
            own = values(hvd.rank(), (999,))
            errors = widened(torch.stack(reduced(*[own] * 36))) - all_values(2, (999,)).sum(0) / 3
            assert errors.mean(0).std() < 1.25 * errors.std() / 6
        hvd.join()

    shape, variables = on_hosts(0, 1, 2)
    pools[shape].configure(PERSEUS_WIRE_BITS="4", **variables).run(reduce)


@pytest.mark.parametrize(
    "backend", ["gloo", pytest.param("perseus", marks=pytest.mark.recent_torch)]
)
def test_ddp(pools, backend):
    def train():
        module = nn.Module()
        model = module.weights = nn.ParameterList(torch.zeros(x) for x in SHAPES if x != (0,))
        gradients = [each for each in of_all_sizes(1) if each.size]
        module.forward = lambda: sum(
            (x * torch.from_numpy(g[hvd.rank()])).sum() for x, g in zip(model, gradients)
        )
        ddp = nn.parallel.DistributedDataParallel(module)
        ddp().backward()
        for weight, everyone in zip(model, gradients):
            assert_within_blocks(widened(weight.grad), everyone, 4)
        assert np.abs(widened(model[4].grad) / gradients[4].mean(0) - 1).mean() > 0.05
        return b"".join(bits(each.grad) for each in model)

    results = run_in_group(pools[TCP_HOSTS].configure(), backend, train, PERSEUS_WIRE_BITS="4")
    assert len(set(results)) == 1


# Of three hosts each sends 4/3 of the data. A block of 32 has a scale of 1 or 2 bytes.
@pytest.mark.parametrize(("asked", "block_bytes"), [("32", 128), ("", 65), ("8", 34), ("4", 18)])
def test_bytes_on_the_link_however_large_the_gradients(pools, get_network, asked, block_bytes):
    job = pools[TCP_HOSTS].configure(PERSEUS_WIRE_BITS=asked)
    host, count = get_network().hosts[1], 8_000_000
    sent = host.bytes_sent_by(job.run, lambda: reduced(torch.ones(count) * 1e20) and None)["eth0"]
    assert sent / count == pytest.approx(block_bytes / 32 * 4 / 3, rel=0.03)


def choose_automatically(backward_seconds):
    """Returns the error of the first and of the last step."""
    feed, gradients = Feed([(2**16,)]), [all_values(hvd.size(), (2**16,))]
    feed.model[0].register_hook(lambda _: time.sleep(backward_seconds))
    errors = [np.abs(feed.step(gradients)[0] - gradients[0].mean(0)).max() for _ in range(4)]
    return errors[0], errors[-1]


# At 4 Mbit/s the gradients take 0.35 s in 16 bits, and twice that in 32.
@pytest.mark.parametrize(
    ("rate", "backward", "chosen", "least", "most"),
    [
        ("4mbit", 0, 8, 5e-3, 0.1),
        pytest.param("4mbit", 0.55, 16, 1e-4, 5e-3, marks=pytest.mark.slow),
        ("10gbit", 0.5, 32, 0, 1e-6),
    ],
)
def test_auto_takes_the_widest_that_hides(pools, get_network, rate, backward, chosen, least, most):
    job, errors = pools[TCP_HOSTS].configure(PERSEUS_WIRE_BITS="auto"), []
    with get_network().hosts[1].slowed(rate):
        printed = job.printed_by(lambda: errors.extend(job.run(choose_automatically, backward)))
    assert re.findall(r"auto chose (\d+) bits", printed) == [str(chosen)]
    assert all(1e-4 < first < 5e-3 and least < last < most for first, last in errors)


def test_a_compression_argument_wins_and_that_is_said(pools):
    def reduce():
        assert reduced(torch.tensor([1.0, 0.001]), compression=hvd.Compression.fp16)[0][1] > 9e-4

    job = pools[TCP_HOSTS].configure(PERSEUS_WIRE_BITS="4")
    assert job.printed_by(job.run, reduce).count("PERSEUS_WIRE_BITS has no effect on") == 1


def test_a_variable_wins_over_a_strategy_that_chooses_the_other_way(monkeypatch):
    from perseus import settings, strategy

    monkeypatch.setattr(strategy, "_applied", {})
    for chosen, variable, text, uses_blocks in (
        (perseus.Strategy(wire="fp16"), "PERSEUS_WIRE_BITS", "8", True),
        (perseus.Strategy(wire_bits=4), "AIAK_FP16_COMPRESSION", "2", False),
    ):
        chosen.apply()
        with monkeypatch.context() as changed:
            changed.setenv(variable, text)
            assert settings.read(strategy.environment()).uses_blocks == uses_blocks
            assert len(strategy.overruled()) == 1
    assert settings.read(strategy.environment()).wire_bits == 4
