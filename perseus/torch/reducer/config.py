"""How a reducer's gradients are to be reduced, and among which ranks."""

from __future__ import annotations

import dataclasses
import enum
from typing import Any, Protocol

import torch

from perseus._core import Compress, DType, ReduceOp
from perseus.runtime.communicators import Communicator
from perseus.runtime.job import Job
from perseus.settings import AUTO, Half, Settings, Wire
from perseus.torch.ops.options import ReduceOptions

_COMPRESS = {
    Wire.FP16: Compress.EVERYWHERE,
    Wire.UNCOMPRESSED: Compress.NOWHERE,
    Wire.MIXED: Compress.BETWEEN_HOSTS,
}


class Link(enum.Enum):
    """What carries a bucket."""

    HOST = enum.auto()  # shared memory, and the transport between hosts
    NCCL_IN_HOST = enum.auto()
    NCCL_ON_RDMA = enum.auto()
    NCCL_ON_TCP = enum.auto()


class Compressor(Protocol):
    def compress(self, tensor: torch.Tensor) -> tuple[torch.Tensor, Any]: ...
    def decompress(self, tensor: torch.Tensor, ctx: Any) -> torch.Tensor: ...


@dataclasses.dataclass(frozen=True)
class Choice:
    """What tuning decides."""

    size_factor: float = 1.0  # of a bucket, against the default
    lanes: int | None = None  # None: all
    has_short_pieces: bool = False


@dataclasses.dataclass(frozen=True)
class ReducerConfig:
    op: ReduceOp = ReduceOp.SUM
    average: bool = True
    predivide: float = 1.0
    wire: Wire | None = None  # None: as the settings say
    compressor: Compressor | None = None  # the user's own, which replaces the wire format
    sparse_as_dense: bool = False
    ranks: tuple[int, ...] | None = None  # of a process set; None: the whole job
    policy: str | None = None  # the name of a sync policy; None: as the settings say
    shards: bool = False  # each rank needs only its shard of a gradient

    def comm_in(self, job: Job) -> Communicator | None:
        """None on a rank outside the process set."""
        if self.ranks is None:
            return job.comms.world
        if job.placement.rank not in self.ranks:
            return None
        if self.ranks not in job.comms.by_ranks:
            raise ValueError(f"the optimizer's process set, of ranks {list(self.ranks)}, is gone")
        return job.comms.by_ranks[self.ranks].comm

    def exact_options(self) -> ReduceOptions:
        return ReduceOptions(self.op, self.average, 1 / self.predivide, self.predivide)

    def bucket_options(
        self,
        settings: Settings,
        dtype: torch.dtype,
        link: Link,
        choice: Choice,
        chosen_bits: int | None,
    ) -> ReduceOptions:
        """`chosen_bits` are those that PERSEUS_WIRE_BITS=auto has come to."""
        options = dataclasses.replace(
            self.exact_options(),
            check_finite=settings.checks_finite,
            lanes=choice.lanes,
            has_short_pieces=choice.has_short_pieces,
            is_gradient=True,
        )
        if self.uses_blocks(settings):
            return _in_blocks(options, settings, dtype, link, chosen_bits)
        is_default = self.wire is None and "wire" not in settings.given
        is_native = link is not Link.HOST and (is_default or dtype.itemsize > 2)
        if is_default and link in (Link.NCCL_IN_HOST, Link.NCCL_ON_RDMA):
            return dataclasses.replace(options, is_native=True)
        is_bf16 = self.uses_bf16(settings)  # which has the range of FP32
        has_scale = not is_bf16 and settings.gradient_scale != AUTO
        return dataclasses.replace(
            options,
            compress=_COMPRESS[settings.wire if self.wire is None else self.wire],
            compressed_type=DType.bfloat16 if is_bf16 else DType.float16,
            compression_scale=float(settings.gradient_scale) if has_scale else 1.0,
            is_native=is_native,
        )

    def uses_blocks(self, settings: Settings) -> bool:
        return settings.uses_blocks and self.wire is None

    def uses_bf16(self, settings: Settings) -> bool:
        return settings.half is Half.BF16 and self.wire is None


def _in_blocks(
    exact: ReduceOptions, settings: Settings, dtype: torch.dtype, link: Link, chosen: int | None
) -> ReduceOptions:
    bits = (chosen or 16) if settings.wire_bits == AUTO else int(settings.wire_bits)
    if link is Link.NCCL_IN_HOST or (
        link is Link.NCCL_ON_RDMA and "wire_bits" not in settings.given
    ):
        bits = 32
    # NCCL sums gradients of 16 bits as they are, unless more or fewer are asked for.
    is_narrow, is_on_nccl = dtype.itemsize == 2, link is not Link.HOST
    if is_on_nccl and is_narrow and bits >= 16:
        return dataclasses.replace(exact, is_native=settings.wire_bits != 32)
    if bits == 32:
        return dataclasses.replace(exact, is_native=is_on_nccl)
    return dataclasses.replace(exact, compress=Compress.BETWEEN_HOSTS, block_bits=bits)
