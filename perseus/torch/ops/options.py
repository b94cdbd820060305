"""What an allreduce computes, and its translation for the core."""

from __future__ import annotations

import dataclasses
import math

import torch

from perseus import _core
from perseus._core import Adasum, Compress, DType, ReduceOp
from perseus.torch.ops.tensors import type_name


@dataclasses.dataclass(frozen=True)
class Reduction:
    """An allreduce of one type, ready for the core."""

    core: _core.Reduction
    dtype: torch.dtype  # what the tensor is converted to first; nearly always its own type
    parts: int  # numbers in an element: 2 for complex types


@dataclasses.dataclass(frozen=True)
class ReduceOptions:
    """Keep one for many calls: translating it costs more than a small allreduce."""

    op: ReduceOp = ReduceOp.SUM
    average: bool = False
    prescale: float = 1.0
    postscale: float = 1.0
    compress: Compress = Compress.NOWHERE
    compressed_type: DType = DType.float16
    compression_scale: float = 1.0
    block_bits: int = 0  # unless 0, a block format in place of those two
    check_finite: bool = False
    lanes: int | None = None  # it takes its turn among the first so many
    has_short_pieces: bool = False  # between hosts
    is_gradient: bool = False
    is_native: bool = False  # NCCL may use its own arithmetic: ncclAvg, and sums in 16 bits
    adasum: Adasum = Adasum.NO
    on_gpu: ReduceOptions | None = None  # what Adasum of a tensor on a GPU comes to
    _by_type: dict[torch.dtype, Reduction] = dataclasses.field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    @property
    def compresses(self) -> bool:
        return self.compress != Compress.NOWHERE

    def for_type(self, dtype: torch.dtype) -> Reduction:
        return self._by_type.get(dtype) or self._by_type.setdefault(dtype, self._translate(dtype))

    def _translate(self, dtype: torch.dtype) -> Reduction:
        name = type_name(dtype)
        if not (math.isfinite(self.prescale) and math.isfinite(self.postscale)):
            raise ValueError(
                f"scale factors must be finite, not {self.prescale} and {self.postscale}"
            )
        if dtype.is_complex and self.op != ReduceOp.SUM:
            raise ValueError(f"{name} tensors can only be summed or averaged")
        if self.adasum != Adasum.NO and not dtype.is_floating_point:
            raise ValueError(f"Adasum takes floating-point tensors, not {name}")
        working = torch.float32 if name.startswith("float8") else dtype
        number = f"float{4 * working.itemsize}" if dtype.is_complex else type_name(working)
        if number not in DType.__members__:
            raise ValueError(f"{name} tensors cannot be reduced")
        core = _core.Reduction(
            type_name=name,
            type=DType.__members__[number],
            op=self.op,
            average=self.average,
            adasum=self.adasum,
            prescale=self.prescale,
            postscale=self.postscale,
            compress=self.compress,
            compression_scale=self.compression_scale,
            compressed_type=self.compressed_type,
            block_bits=self.block_bits,
            check_finite=self.check_finite,
            lanes=self.lanes,
            has_short_pieces=self.has_short_pieces,
            is_gradient=self.is_gradient,
            is_native=self.is_native,
        )
        return Reduction(core, working, 2 if dtype.is_complex else 1)


AVERAGE = ReduceOptions(average=True)
MAXIMUM = ReduceOptions(ReduceOp.MAX)
