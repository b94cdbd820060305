"""What the core needs to know of a tensor, and which tensors it can take."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import torch

from perseus import _core
from perseus._core import Compress, ReduceOp


@functools.cache
def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def require_dense_host_tensor(tensor: Any) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"expected a torch.Tensor, not {type(tensor).__name__}")
    if not tensor.is_cpu:
        raise ValueError(f"tensors on device {tensor.device} are not supported, only on the CPU")
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        raise ValueError("sparse, quantized and nested tensors are not supported, only dense ones")


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor's memory is its values in row-major order."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def plain_copy(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device=tensor.device).copy_(
        tensor
    )


def address_of(tensor: torch.Tensor) -> int:
    address = tensor.data_ptr()
    if not address and tensor.numel():
        raise ValueError(f"this {type(tensor).__name__} has no memory of its own")
    return address


@dataclasses.dataclass(frozen=True)
class Reduction:
    """An allreduce of one type, ready for the core."""

    core: _core.Reduction
    dtype: torch.dtype  # what the tensor is converted to first; nearly always its own type
    parts: int  # numbers in an element: 2 for complex types


@functools.lru_cache(maxsize=256)
def reduction(
    dtype: torch.dtype,
    op: ReduceOp,
    average: bool = False,
    prescale: float = 1.0,
    postscale: float = 1.0,
    compress: Compress = Compress.NOWHERE,
    compression_scale: float = 1.0,
    check_finite: bool = False,
    is_gradient: bool = False,
) -> Reduction:
    if not (math.isfinite(prescale) and math.isfinite(postscale)):
        raise ValueError(f"scale factors must be finite, not {prescale} and {postscale}")
    if dtype.is_complex and op != ReduceOp.SUM:
        raise ValueError(f"{type_name(dtype)} tensors can only be summed or averaged")
    name = type_name(dtype)
    working = torch.float32 if name.startswith("float8") else dtype
    number = f"float{4 * working.itemsize}" if dtype.is_complex else type_name(working)
    if number not in _core.DType.__members__:
        raise ValueError(f"{name} tensors cannot be reduced")
    core = _core.Reduction(
        type_name=name,
        type=_core.DType.__members__[number],
        op=op,
        average=average,
        prescale=prescale,
        postscale=postscale,
        compress=compress,
        compression_scale=compression_scale,
        check_finite=check_finite,
        is_gradient=is_gradient,
    )
    return Reduction(core, working, 2 if dtype.is_complex else 1)
