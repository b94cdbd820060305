import hashlib

import numpy as np
import pytest
import torch

import perseus.torch.horovod as hvd
from support import reference
from support.pool import on_every_rank
from support.reference import LAYOUT_SHAPE, LAYOUTS, all_values, assert_rounded, bits, values

# On both sides of the sizes at which the core changes its algorithm or begins another chunk.
COUNTS = [1, 7, 4096, 16385, 65536, 131073, 1_300_021]


@pytest.mark.parametrize("dtype", reference.ALL_TYPES, ids=str)
@on_every_rank
def test_sum_of_every_type(dtype):
    for shape in [(), (0,), (3, 0, 2), (5, 7), (70_001,)]:
        own = values(hvd.rank(), shape, dtype)
        before = bits(own)
        result = hvd.allreduce(own, op=hvd.Sum)
        expected = all_values(hvd.size(), shape, dtype).sum(0)
        assert result.dtype == dtype
        assert_rounded(result, expected > 0 if dtype is torch.bool else expected)
        assert bits(own) == before


@on_every_rank
def test_every_operation_on_every_real_type():
    for dtype in reference.FLOATS + reference.INTEGERS:
        own, everyone = values(hvd.rank(), (1001,), dtype), all_values(hvd.size(), (1001,), dtype)
        mean = everyone.mean(0) if dtype.is_floating_point else np.trunc(everyone.mean(0))
        assert_rounded(hvd.allreduce(own), mean)
        assert_rounded(hvd.allreduce(own, op=hvd.Min), everyone.min(0))
        assert_rounded(hvd.allreduce(own, op=hvd.Max), everyone.max(0))
        factors = np.arange(hvd.size())[:, None] % 2 + np.array([[0, 1]])
        own = torch.from_numpy(factors[hvd.rank()]).to(dtype)
        assert_rounded(hvd.allreduce(own, op=hvd.Product), factors.prod(0))


@on_every_rank
def test_min_and_max_of_bools_are_all_and_any():
    own, everyone = values(hvd.rank(), (99,), torch.bool), all_values(hvd.size(), (99,), torch.bool)
    assert_rounded(hvd.allreduce(own, op=hvd.Min), everyone.all(0))
    assert_rounded(hvd.allreduce(own, op=hvd.Max), everyone.any(0))


@pytest.mark.parametrize("count", COUNTS)
def test_ranks_get_the_same_bits(job, count):
    def reduce():
        own = values(hvd.rank(), (count,))
        result = hvd.allreduce(own)
        assert hvd.allreduce_(own) is own
        assert bits(own) == bits(result)
        assert_rounded(result, all_values(hvd.size(), (count,)).mean(0))
        return hashlib.sha256(bits(result)).hexdigest()

    assert len(set(job.run(reduce))) == 1


@pytest.mark.parametrize("layout", LAYOUTS)
@on_every_rank
def test_layouts_may_differ_among_ranks(layout):
    own = LAYOUTS[layout if hvd.rank() % 2 == 0 else "contiguous"](values(hvd.rank(), LAYOUT_SHAPE))
    expected, strides = all_values(hvd.size(), LAYOUT_SHAPE).mean(0), own.stride()
    assert_rounded(hvd.allreduce(own), expected)
    assert hvd.synchronize(hvd.allreduce_async_(own)) is own
    assert_rounded(own, expected)
    assert own.stride() == strides


@on_every_rank
def test_in_place_on_a_slice_leaves_the_rest_alone():
    for part in [slice(3, 9), slice(1, None, 3)]:
        buffer = torch.full((12,), float(hvd.rank()))
        hvd.allreduce_(buffer[part], op=hvd.Sum)
        expected = np.full(12, hvd.rank())
        expected[part] = sum(range(hvd.size()))
        assert_rounded(buffer, expected)


@on_every_rank
def test_lazy_views_are_resolved():
    own = values(hvd.rank(), (6,), torch.complex64)
    expected = all_values(hvd.size(), (6,), torch.complex64).sum(0)
    assert_rounded(hvd.allreduce(own.conj(), op=hvd.Sum).resolve_conj(), expected.conj())
    assert_rounded(hvd.allreduce(own.conj().imag, op=hvd.Sum), -expected.imag)
    assert_rounded(hvd.allreduce(own[:1].expand(4), op=hvd.Sum), expected[:1].repeat(4))


@pytest.mark.parametrize("dtype", reference.FLOATS, ids=str)
@on_every_rank
def test_prescale_and_postscale(dtype):
    own, everyone = values(hvd.rank(), (20_000,), dtype), all_values(hvd.size(), (20_000,), dtype)
    factors = {"prescale_factor": 0.3, "postscale_factor": -7}
    # The prescaled tensor is rounded to its type, and so is the result.
    bound = 4 * torch.finfo(dtype).eps * (2.1 * np.abs(everyone).sum(0) + 1e-3)
    for op, share in [(hvd.Sum, 1), (hvd.Average, 1 / hvd.size())]:
        result = reference.widened(hvd.allreduce(own, op=op, **factors))
        assert (np.abs(result - everyone.sum(0) * -2.1 * share) <= bound * share).all()
    assert_rounded(hvd.allreduce(own, op=hvd.Max, prescale_factor=-1), -everyone.min(0))


@on_every_rank
def test_integers_lose_no_digits():
    own = torch.tensor([2**62 + 1, -(2**62) - 1])
    assert hvd.allreduce(own).tolist() == own.tolist()
    total = hvd.allreduce(torch.tensor([2**58 + hvd.rank()]), op=hvd.Sum)
    assert total.item() == sum(2**58 + rank for rank in range(hvd.size()))


@on_every_rank
def test_the_mean_of_large_halves_does_not_overflow():
    own = torch.full((40_000,), 60_000.0, dtype=torch.float16)
    assert torch.equal(hvd.allreduce(own), own)


@on_every_rank
def test_nan_and_inf_reach_every_rank():
    special = [float("nan"), float("inf"), -float("inf")]
    own = torch.tensor(special if hvd.rank() == hvd.size() - 1 else [1.0] * 3)
    for compression in (hvd.Compression.none, hvd.Compression.fp16):
        np.testing.assert_array_equal(hvd.allreduce(own, compression=compression), special)
    for op in (hvd.Min, hvd.Max):
        assert hvd.allreduce(own, op=op)[0].isnan()


@on_every_rank
def test_fp16_compression_rounds_but_never_overflows():
    shape = (300_000,)
    everyone = all_values(hvd.size(), shape)
    result = hvd.allreduce(values(hvd.rank(), shape), compression=hvd.Compression.fp16)
    error = np.abs(result.numpy() - everyone.mean(0)).max()
    assert result.dtype == torch.float32
    assert error < 4e-3
    assert error > 1e-5 or hvd.size() == 1

    own = values(hvd.rank(), shape)
    own[123_456] = 1e30
    result = hvd.allreduce(own, compression=hvd.Compression.fp16)
    expected = everyone.mean(0)
    expected[123_456] = 1e30
    np.testing.assert_allclose(result, expected, 1e-6, 4e-3)


@on_every_rank
def test_a_compressor_of_the_users_own():
    class Halve:
        compress = staticmethod(lambda tensor: (tensor[::2], len(tensor)))
        decompress = staticmethod(lambda tensor, length: tensor.repeat_interleave(2)[:length])

    result = hvd.allreduce(values(hvd.rank(), (5,)), compression=Halve)
    assert_rounded(result, all_values(hvd.size(), (5,)).mean(0)[[0, 0, 2, 2, 4]])


@on_every_rank
def test_the_deprecated_average_argument():
    own = torch.tensor(2.0)
    with pytest.warns(DeprecationWarning, match="average"):
        assert hvd.allreduce(own, average=False) == 2 * hvd.size()
    with pytest.warns(DeprecationWarning, match="average"):
        assert hvd.allreduce(own, "a name in the wrong place") == 2


@on_every_rank
def test_gradient():
    own = values(hvd.rank(), (4,)).requires_grad_()
    (hvd.allreduce(own, op=hvd.Sum) * values(hvd.rank(), (4,), seed=1)).sum().backward()
    assert_rounded(own.grad, all_values(hvd.size(), (4,), seed=1).sum(0))


@on_every_rank
def test_inference_mode():
    with torch.inference_mode():
        own = LAYOUTS["transposed"](values(hvd.rank(), LAYOUT_SHAPE))
        gathered = hvd.synchronize(hvd.allgather_async(own))
        hvd.allreduce_(own)
    assert_rounded(own, all_values(hvd.size(), LAYOUT_SHAPE).mean(0))
    assert_rounded(gathered, np.concatenate(all_values(hvd.size(), LAYOUT_SHAPE)))
