"""Gradients that are cast to 16 bits, their scale, and the bytes that cross the link."""

import warnings

import numpy as np
import pytest
import torch

import perseus.torch.horovod as hvd
from support import gpu
from support.feed import reduced
from support.jobs import FOUR_RANKS, MPI_HOSTS, TCP_HOSTS, THREE_RANKS, TWO_RANKS
from support.reference import all_values, assert_rounded, bits, values, widened

FP16_EPSILON = 2.0**-10

# Each sends FP16 on some hop.
COMPRESSING = {
    "one host": (THREE_RANKS, {"PERSEUS_ALLREDUCE_DTYPE": "0"}),
    "TCP, by its scale": (TCP_HOSTS, {"PERSEUS_ALLREDUCE_GRADIENT_SCALE": "10"}),
    "TCP, flat": (TCP_HOSTS, {"PERSEUS_ALLREDUCE_DTYPE": "2", "PERSEUS_ALLREDUCE_MODE": "0"}),
    "MPI, everywhere": (MPI_HOSTS, {"PERSEUS_ALLREDUCE_DTYPE": "0"}),
    "MPI, mixed": (MPI_HOSTS, {"PERSEUS_ALLREDUCE_DTYPE": "2"}),
    "GPU, NCCL, by its scale": (
        THREE_RANKS,
        {"PERSEUS_ALLREDUCE_GRADIENT_SCALE": "10", **gpu.variables(hosts=[0, 0, 1], seed=5)},
    ),
    "GPU, NCCL, mixed on uneven hosts": (
        FOUR_RANKS,
        {"PERSEUS_ALLREDUCE_DTYPE": "2", **gpu.variables(hosts=[0, 1, 1, 1], seed=6, lazy=1)},
    ),
    "GPU, CPU-Reduce": (THREE_RANKS, {"PERSEUS_ALLREDUCE_DTYPE": "0", **gpu.variables(False)}),
}


@pytest.fixture(scope="module", params=COMPRESSING)
def kind_of_job(request):
    return COMPRESSING[request.param]


def assert_within_fp16(found, everyone):
    """A value is rounded at most four times: going into, and out of, each of two levels."""
    bound = 2 * FP16_EPSILON * np.abs(everyone).mean(0) + 1e-8
    assert (np.abs(widened(found) - everyone.mean(0)) <= bound).all()


@pytest.mark.parametrize("count", [100, 700_001])
def test_gradients_are_rounded_alike_on_all_ranks(job, count):
    def reduce():
        (found,) = reduced(values(hvd.rank(), (count,)))
        everyone = all_values(hvd.size(), (count,))
        assert_within_fp16(found, everyone)
        assert np.abs(widened(found) - everyone.mean(0)).max() > 1e-5
        return bits(found)

    assert len(set(job.run(reduce))) == 1


@pytest.mark.parametrize("count", [100, 700_001])
def test_an_overflow_never_corrupts_a_finite_gradient(job, count):
    def reduce():
        steps = np.stack([all_values(hvd.size(), (count,), seed=step) for step in range(12)])
        steps[1, 1, -1] = 7000  # only once it is scaled
        steps[2, :, count // 2] = 4000  # only once it is summed
        steps[3, 0:2, 0] = 1e30, -1e30  # although the sum does not
        steps[4:9] *= 1e6  # again and again
        results = reduced(*torch.from_numpy(steps[:, hvd.rank()]).float())
        for found, everyone in zip(results, steps):
            assert_within_fp16(found, everyone)
        return bits(torch.stack(results))

    assert len(set(job.run(reduce))) == 1


def test_a_real_nan_or_inf_arrives_and_spoils_nothing_else(job):
    def reduce():
        own = values(hvd.rank(), (1000,))
        if hvd.rank() == 2:
            own[:2] = torch.tensor([np.nan, -np.inf])
        (found,) = reduced(own)
        assert found[0].isnan() and found[1] == -np.inf
        assert_within_fp16(found[2:], all_values(hvd.size(), (1000,))[:, 2:])

    job.run(reduce)


def test_plain_allreduces_and_other_types_are_never_compressed(job):
    def reduce():
        found = hvd.allreduce(values(hvd.rank(), (999,)))
        assert_rounded(found, all_values(hvd.size(), (999,)).mean(0))
        (found,) = reduced(values(hvd.rank(), (999,), torch.float64))
        assert_rounded(found, all_values(hvd.size(), (999,), torch.float64).mean(0))

    job.run(reduce)


@pytest.mark.parametrize("scale", ["", "1", "1e6"])
@pytest.mark.parametrize("place", [{}, gpu.variables()], ids=["host", "GPU, NCCL"])
def test_the_scale_keeps_small_gradients(pools, scale, place):
    def reduce():
        factor = np.float32(scale or 10)
        everyone = (all_values(2, (999,)) * 1e-7).astype(np.float32)
        on_the_wire = (everyone * factor).astype(np.float16)
        expected = on_the_wire.astype(np.float64).mean(0) / factor
        (found,) = reduced(torch.from_numpy(everyone[hvd.rank()]))
        np.testing.assert_allclose(found, expected, FP16_EPSILON)

    variables = {"PERSEUS_ALLREDUCE_DTYPE": "0", "PERSEUS_ALLREDUCE_GRADIENT_SCALE": scale}
    pools[TWO_RANKS].configure(**variables, **place).run(reduce)


@pytest.mark.parametrize("place", [{}, gpu.variables()], ids=["host", "GPU, NCCL"])
def test_the_automatic_scale_follows_the_gradients(pools, place):
    def reduce():
        sizes = [
            1e-12,
            1e-12,
            1e-11,
            1e9,
            1e9,
            np.inf,
            1e9,
            *(1e9 / 3.0**n for n in range(30)),
            0,
            1,
        ]
        steps = [all_values(2, (999,), seed=step) * size for step, size in enumerate(sizes)]
        results = reduced(*(torch.from_numpy(each[hvd.rank()]).float() for each in steps))
        errors = {
            step: np.abs(widened(found) - everyone.mean(0)).max() / size
            for step, (found, everyone, size) in enumerate(zip(results, steps, sizes))
            if 0 < size < np.inf
        }
        assert max(errors.values()) < 4 * FP16_EPSILON
        assert min(errors[step] for step in (1, 2, *range(12, 37))) > 1e-5, "they went as FP32"
        return bits(torch.stack(results))

    variables = {"PERSEUS_ALLREDUCE_DTYPE": "0", "PERSEUS_ALLREDUCE_GRADIENT_SCALE": "Auto"}
    assert len(set(pools[TWO_RANKS].configure(**variables, **place).run(reduce))) == 1


@pytest.mark.parametrize("place", [{}, gpu.variables()], ids=["host", "GPU, NCCL"])
def test_bf16_has_eight_bits_and_the_range_of_fp32(pools, place):
    def reduce():
        sizes = torch.logspace(-30, 30, 999)
        rounded = [widened((values(rank, (999,)) * sizes).bfloat16()) for rank in range(2)]
        (found,) = reduced(values(hvd.rank(), (999,)) * sizes)
        np.testing.assert_allclose(widened(found), np.mean(rounded, 0), 2.0**-8)
        assert torch.equal(found, found.bfloat16().float())
        assert reduced(torch.tensor([1 + 2.0**-9]), compression=hvd.Compression.fp16)[0] > 1

    pools[TWO_RANKS].configure(AIAK_FP16_COMPRESSION="2", **place).run(reduce)


def test_compression_argument_overrides_the_variable(pools):
    def reduce():
        assert reduced(torch.tensor([1 + 1e-5]))[0] == 1 + 1e-5
        assert reduced(torch.tensor([1 + 1e-5]), compression=hvd.Compression.fp16)[0] == 1

    pools[TWO_RANKS].configure(PERSEUS_ALLREDUCE_DTYPE="1").run(reduce)


# A sum over n parties has each send 2(n-1)/n of the data. Two levels have 2 (MPI) or 3 (TCP)
# hosts as parties; flat has 4 ranks (TCP), of which the second host has one.
@pytest.mark.parametrize(
    ("shape", "dtype", "mode", "bytes_per_element"),
    [
        (MPI_HOSTS, "1", "1", 4),
        (MPI_HOSTS, "2", "", 2),
        (TCP_HOSTS, "1", "", 4 * 4 / 3),
        (TCP_HOSTS, "2", "", 2 * 4 / 3),
        (TCP_HOSTS, "1", "0", 4 * 6 / 4),
        (TCP_HOSTS, "0", "0", 2 * 6 / 4),
    ],
)
def test_bytes_on_the_link(pools, get_network, shape, dtype, mode, bytes_per_element):
    job = pools[shape].configure(PERSEUS_ALLREDUCE_DTYPE=dtype, PERSEUS_ALLREDUCE_MODE=mode)
    host, count = get_network().hosts[1], 4_000_000
    sent = host.bytes_sent_by(job.run, lambda: reduced(torch.ones(count)) and None)["eth0"]
    assert sent / count == pytest.approx(bytes_per_element, rel=0.05)


@pytest.mark.parametrize(
    ("variables", "sizes", "words"),
    [
        ({"PERSEUS_ALLREDUCE_DTYPE": "0"}, [1e5] * 40, "often overflow"),
        ({"AIAK_FP16_COMPRESSION": "1"}, [1e-8] * 40, "flush to zero"),
        ({"PERSEUS_ALLREDUCE_DTYPE": "0"}, [1] * 20 + [1e-8] * 70, "flush to zero"),
        ({"PERSEUS_ALLREDUCE_DTYPE": "0"}, [1e5, 1e5, np.inf, np.inf, *[1] * 40], None),
        ({"AIAK_FP16_COMPRESSION": "2"}, [1e5] * 5 + [1e-8] * 5, None),
        ({"PERSEUS_ALLREDUCE_DTYPE": "2"}, [1e-8] * 10, None),
    ],
    ids=["large", "small", "small later", "rarely large", "BF16", "not cast in one host"],
)
def test_a_scale_that_does_not_fit_draws_one_warning(pools, variables, sizes, words):
    def reduce():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            reduced(*(values(hvd.rank(), (999,)) * size for size in sizes))
        return [str(each.message) for each in caught]

    first, second = pools[TWO_RANKS].configure(**variables).run(reduce)
    assert [words in each for each in first + second] == [True] * bool(words)
