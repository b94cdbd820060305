"""A section of a checkpoint: a pickle, and after it the bytes of its tensors and arrays."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from perseus.torch.horovod import layouts
from perseus.torch.horovod.elastic.copies import is_plain
from perseus.torch.ops import objects

_LENGTH_BYTES = 8


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor.cpu().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


class Encoded:
    """It refers to the tensors, which must not change until `pieces` has been gone through."""

    def __init__(self, value: Any) -> None:
        self.tensors: list[torch.Tensor] = []
        self._references: dict[int, tuple[Any, Any]] = {}  # by id, with what keeps that id taken
        self._end = 0
        self._pickle = objects.to_bytes(value, self._refer_to)
        self.size = _LENGTH_BYTES + len(self._pickle) + self._end
        gpus = {each.device for each in self.tensors if each.is_cuda}
        self._filled = {gpu: torch.cuda.current_stream(gpu).record_event() for gpu in gpus}

    def _refer_to(self, value: Any) -> Any:
        if type(value) is not torch.Tensor and type(value) is not np.ndarray:
            return None
        if id(value) not in self._references:
            self._references[id(value)] = self._describe(value), value
        return self._references[id(value)][0]

    def _describe(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            if value.dtype.kind not in "biufc" or not (value.size and value.flags.writeable):
                return None
            data = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
            return "array", *self._append(torch.from_numpy(data)), value.dtype.str, value.shape
        if not is_plain(value) or value.is_meta:
            packed = layouts.pack(value)
            return packed and ("packed", packed.saved, packed.is_cuda, packed.is_mkldnn)
        strides = None if value.is_contiguous() else torch.empty_like(value, device="meta").stride()
        dtype = str(value.dtype).removeprefix("torch.")
        return "tensor", *self._append(value), dtype, tuple(value.shape), strides, value.is_cuda

    def _append(self, tensor: torch.Tensor) -> tuple[int, int]:
        self.tensors.append(tensor)
        start, self._end = self._end, self._end + tensor.numel() * tensor.element_size()
        return start, self._end

    def pieces(self) -> Iterator[torch.Tensor]:
        """Bytes in host memory. A GPU's come one tensor at a time, beside the training's stream."""
        length = len(self._pickle).to_bytes(_LENGTH_BYTES, "little")
        yield torch.frombuffer(bytearray(length), dtype=torch.uint8)
        yield self._pickle
        streams = {gpu: torch.cuda.Stream(gpu) for gpu in self._filled}
        for gpu, stream in streams.items():
            stream.wait_event(self._filled[gpu])
        for tensor in self.tensors:
            if tensor.is_cuda:
                with torch.cuda.stream(streams[tensor.device]):
                    tensor = tensor.cpu()
            yield _bytes_of(tensor)


def decode(section: torch.Tensor) -> Any:
    """The result shares no memory with the section. What was on a GPU comes to the current one."""
    end = _LENGTH_BYTES + int.from_bytes(section[:_LENGTH_BYTES].numpy().tobytes(), "little")
    pickled, data = section[_LENGTH_BYTES:end], section[end:]
    gpu = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    made: dict[int, Any] = {}

    def make(kind: str, *facts: Any) -> Any:
        if kind == "packed":
            return layouts.unpack(layouts.Packed(*facts), gpu)
        start, stop, dtype, shape, *more = facts
        if kind == "array":
            return data[start:stop].numpy().copy().view(dtype).reshape(shape)
        strides, is_cuda = more
        tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
        _bytes_of(tensor).copy_(data[start:stop])
        if strides:
            tensor = tensor.new_empty_strided(shape, strides).copy_(tensor)
        return tensor.to(gpu) if is_cuda else tensor

    def look_up(reference: tuple[Any, ...]) -> Any:
        """Pickle hands the same tuple for each mention of one tensor, and keeps it alive."""
        if id(reference) not in made:
            made[id(reference)] = make(*reference)
        return made[id(reference)]

    with torch.inference_mode(False):
        return objects.from_bytes(pickled, look_up)
