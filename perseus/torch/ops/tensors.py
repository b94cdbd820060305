"""What the core needs to know of a tensor, and which tensors it can take."""

from __future__ import annotations

import functools
from typing import Any

import torch

from perseus.torch import cuda


@functools.cache
def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def require_dense(tensor: Any) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"expected a torch.Tensor, not {type(tensor).__name__}")
    if not (tensor.is_cpu or tensor.is_cuda):
        raise ValueError(f"tensors on device {tensor.device} are not supported, only cpu and cuda")
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        raise ValueError("sparse, quantized and nested tensors are not supported, only dense ones")


def place_of(tensor: torch.Tensor) -> tuple[int, tuple[int]] | None:
    """The tensor's GPU and the current stream on it, or None for host memory."""
    device = cuda.device_of(tensor)
    return None if device is None else (device, (cuda.current_stream(device),))


def make_usable_anywhere(tensor: torch.Tensor) -> torch.Tensor:
    """Waits for the current stream to write it, since any stream may use a collective's result."""
    if (device := cuda.device_of(tensor)) is not None:
        cuda.finish(device)
    return tensor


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
