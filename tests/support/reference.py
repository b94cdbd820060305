"""Inputs that any rank can recompute for any other, and what NumPy makes of them."""

import numpy as np
import torch


def _types(names):
    return [getattr(torch, name) for name in names.split() if hasattr(torch, name)]


FLOATS = _types("float16 bfloat16 float32 float64")
FLOAT8S = _types("float8_e4m3fn float8_e5m2")
COMPLEXES = _types("complex64 complex128")
INTEGERS = _types("int8 uint8 int16 uint16 int32 uint32 int64 uint64")
ALL_TYPES = [*FLOATS, *FLOAT8S, *COMPLEXES, *INTEGERS, torch.bool]


def values(rank, shape, dtype=torch.float32, seed=0):
    """Small enough that a sum over the ranks fits in every type."""
    generator = np.random.default_rng([seed, rank])
    if dtype.is_complex:
        array = generator.normal(size=shape) + 1j * generator.normal(size=shape)
    elif dtype.is_floating_point:
        array = generator.normal(size=shape)
    elif dtype is torch.bool:
        array = generator.random(shape) < 0.5
    else:
        array = generator.integers(-20 if dtype.is_signed else 0, 21, shape)
    return torch.from_numpy(np.asarray(array)).to(dtype)


def widened(tensor):
    return tensor.detach().to(torch.complex128 if tensor.is_complex() else torch.float64).numpy()


def all_values(size, shape, dtype=torch.float32, seed=0):
    """In float64, with a first dimension for the rank."""
    return np.stack([widened(values(rank, shape, dtype, seed)) for rank in range(size)])


def assert_rounded(found, expected):
    """Allows one rounding to the tensor's type, after arithmetic on numbers near 1."""
    assert tuple(found.shape) == np.shape(expected)
    if found.is_floating_point() or found.is_complex():
        limits = torch.finfo(found.dtype)
        arithmetic = min(limits.eps, torch.finfo(torch.float32).eps)
        tolerance = 16 * arithmetic + limits.tiny * limits.eps
        np.testing.assert_allclose(widened(found), expected, limits.eps, tolerance)
    else:
        np.testing.assert_array_equal(widened(found), expected)


def bits(tensor):
    dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return dense.flatten().view(torch.uint8).numpy().tobytes()


# Each gives a tensor of shape (2, 3, 4, 5) another arrangement in memory, with the same values.
LAYOUTS = {
    "contiguous": torch.clone,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.transpose(0, 3).contiguous().transpose(0, 3),
    "with gaps": lambda x: x.repeat_interleave(2, dim=-1)[..., ::2],
    "at an odd offset": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
}
LAYOUT_SHAPE = (2, 3, 4, 5)
