"""How each kind of tensor in a model's or an optimizer's state gets the root's values.

Most consist of dense parts, which are broadcast in place. The size of a sparse tensor and the scale
of a quantized one are the root's to tell, so these travel packed, as mkldnn's opaque tensors do.
"""

from __future__ import annotations

import copy
import dataclasses
import io
from typing import Any

import torch

from perseus.torch.compat import names
from perseus.torch.ops import objects


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)


def has_dense_parts(tensor: torch.Tensor) -> bool:
    return is_dense(tensor) or tensor.is_nested


def _expanded_dimensions(tensor: torch.Tensor) -> list[int]:
    steps = enumerate(tensor.stride()) if tensor.numel() else ()
    return [dimension for dimension, step in steps if step == 0 and tensor.shape[dimension] > 1]


def dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Views that cover the tensor's memory, and are not expanded."""
    if tensor.is_nested:
        with torch.inference_mode(tensor.is_inference()):  # a jagged one has views in no other
            return list(tensor.detach().unbind())
    for dimension in _expanded_dimensions(tensor):
        tensor = tensor.detach().narrow(dimension, 0, 1)
    return [tensor]


def describe(name: str, tensor: torch.Tensor) -> str:
    """What the ranks must agree on. Raises for a tensor that has no values."""
    if torch.nn.parameter.is_lazy(tensor):
        raise ValueError(f"{name!r} is not initialized yet; run the lazy module once first")
    if tensor.is_meta:
        raise ValueError(
            f"{name!r} is on the meta device; give it memory first, as to_empty() does"
        )
    if tensor.is_nested:
        return f"nested of [{', '.join(map(objects.describe, dense_parts(tensor)))}]"
    fact = objects.describe(tensor)
    if tensor.layout is not torch.strided:
        return f"{fact} in layout {tensor.layout}"
    expanded = _expanded_dimensions(tensor)
    return f"{fact}, expanded in dimensions {expanded}" if expanded else fact


@dataclasses.dataclass(frozen=True)
class Packed:
    saved: bytes
    is_cuda: bool
    is_mkldnn: bool


def pack(value: Any) -> Packed | None:
    """A `persistent_id` for pickle, which by itself would put a tensor on the root's GPU."""
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        return None
    stream = io.BytesIO()
    torch.save(value.detach().to_dense() if value.is_mkldnn else value, stream)
    return Packed(stream.getvalue(), value.is_cuda, value.is_mkldnn)


def unpack(packed: Packed, gpu: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        tensor: torch.Tensor = torch.load(
            io.BytesIO(packed.saved), gpu if packed.is_cuda else None, weights_only=False
        )
        return tensor.to_mkldnn() if packed.is_mkldnn else tensor


def are_alike(own: Any, received: Any) -> bool:
    """Whether `overwrite` can take them."""
    if not all(isinstance(each, torch.Tensor) and not each.is_nested for each in (own, received)):
        return False
    if is_dense(own) and _expanded_dimensions(own):
        return False
    return (own.layout, own.dtype, own.shape) == (received.layout, received.dtype, received.shape)


def _quantization(tensor: torch.Tensor) -> tuple[Any, ...]:
    if tensor.qscheme() == torch.per_tensor_affine:
        return tensor.q_scale(), tensor.q_zero_point()
    scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return tensor.q_per_channel_axis(), scales.tolist(), zero_points.tolist()


def overwrite(own: torch.Tensor, received: torch.Tensor) -> None:
    """Writes into the memory that `own` may share with a model, if that alone makes the two equal.

    Otherwise `own` gets other memory, lest the model read new contents with its old description.
    """
    with torch.inference_mode(own.is_inference()), torch.no_grad():
        if own.is_sparse:
            if (names.nnz(own), own.sparse_dim(), own.is_coalesced()) == (
                names.nnz(received),
                received.sparse_dim(),
                received.is_coalesced(),
            ):
                names.indices(own).copy_(names.indices(received))
                names.values(own).copy_(names.values(received))
            else:
                own.copy_(received)
        elif own.is_quantized:
            can_copy = own.dtype not in (torch.quint4x2, torch.quint2x4)
            if can_copy and _quantization(own) == _quantization(received):
                own.copy_(received)
            else:
                own.data = copy.deepcopy(received)  # an inference tensor, if `own` is one
        elif own.is_mkldnn or is_dense(own):
            own.copy_(received)
        else:
            own.resize_as_sparse_(received).copy_(received)
