"""What is known of one parameter's gradient, and how gradients are to be reduced."""

from __future__ import annotations

import dataclasses
import enum
import weakref
from typing import TYPE_CHECKING, Any, Protocol

import torch

from perseus._core import Compress, DType, ReduceOp
from perseus.errors import SettingsError
from perseus.job.communicators import Communicator
from perseus.job.startup import Job
from perseus.settings import AUTO, Half, Settings, Wire, variable_of
from perseus.torch.gradients.carry import Carry
from perseus.torch.ops.options import ReduceOptions

if TYPE_CHECKING:
    from perseus.torch.gradients.bucket import Bucket

_COMPRESS = {
    Wire.FP16: Compress.EVERYWHERE,
    Wire.UNCOMPRESSED: Compress.NOWHERE,
    Wire.MIXED: Compress.BETWEEN_HOSTS,
}


class Compressor(Protocol):
    def compress(self, tensor: torch.Tensor) -> tuple[torch.Tensor, Any]: ...
    def decompress(self, tensor: torch.Tensor, ctx: Any) -> torch.Tensor: ...


@dataclasses.dataclass(frozen=True)
class Choice:
    """What tuning decides."""

    size_factor: float = 1.0  # of a bucket, against the default
    lanes: int | None = None  # None: all
    is_flat: bool = False


class Merge(enum.Enum):
    """Whether a `.grad` has been put together with those of a window's earlier steps."""

    NOT_YET = enum.auto()
    DONE = enum.auto()
    REOPENED = enum.auto()  # it is their sum, not their mean, so that backward can add to it


# Pickled optimizers hold one.
@dataclasses.dataclass(frozen=True)
class Method:
    op: ReduceOp = ReduceOp.SUM
    average: bool = True
    predivide: float = 1.0
    wire: Wire | None = None  # None: as the settings say
    compressor: Compressor | None = None  # the user's own, which replaces the wire format
    sparse_as_dense: bool = False
    ranks: tuple[int, ...] | None = None  # of a process set; None: the whole job
    adasum: bool = False  # gradients stay local, and the updates are combined
    shards: bool = False  # each rank needs only its stretch of a gradient

    @property
    def sums(self) -> bool:
        """A sum, unlike a mean, changes if it is reduced a second time."""
        return self.op == ReduceOp.SUM and not (self.average or self.adasum)

    def comm_in(self, job: Job) -> Communicator | None:
        """None on a rank outside the process set."""
        if self.ranks is None:
            return job.comms.world
        if job.placement.rank not in self.ranks:
            return None
        if self.ranks not in job.comms.by_ranks:
            raise ValueError(f"the optimizer's process set, of ranks {list(self.ranks)}, is gone")
        return job.comms.by_ranks[self.ranks].comm

    def plain_options(self) -> ReduceOptions:
        """With no compression."""
        return ReduceOptions(self.op, self.average, 1 / self.predivide, self.predivide)

    def bucket_options(self, settings: Settings, on_gpu: bool, choice: Choice) -> ReduceOptions:
        compress = _COMPRESS[settings.wire if self.wire is None else self.wire]
        if on_gpu and self.wire is None and "wire" not in settings.given:
            compress = Compress.OUTSIDE_SHARED_MEMORY
        is_bf16 = self.uses_bf16(settings)  # which has the range of FP32
        has_scale = not is_bf16 and settings.gradient_scale != AUTO
        return dataclasses.replace(
            self.plain_options(),
            compress=compress,
            compressed_type=DType.bfloat16 if is_bf16 else DType.float16,
            compression_scale=float(settings.gradient_scale) if has_scale else 1.0,
            check_finite=settings.checks_finite,
            lanes=choice.lanes,
            is_flat=choice.is_flat,
            is_gradient=True,
        )

    def uses_bf16(self, settings: Settings) -> bool:
        return settings.half is Half.BF16 and self.wire is None

    def require_sense(self, settings: Settings) -> None:
        """Raises SettingsError if a variable asks for what this method cannot do."""
        refused = [name for name in settings.carrying if name != variable_of("accumulated_steps")]
        if self.adasum:
            refused = settings.carrying + [variable_of("replays")] * settings.replays
            what = "op=Adasum, under which gradients stay on their rank"
        elif self.compressor:
            what = "a compressor of your own, which gets each gradient whole"
        elif self.op != ReduceOp.SUM:
            what = f"op={self.op.name.title()}: only parts of a sum can be sent later"
        else:
            return
        if refused:
            raise SettingsError(f"{refused[0]} cannot go with {what}")


class Gradient:
    __slots__ = (
        "arrival",
        "bucket",
        "fresh",
        "held",
        "last_pass",
        "merge",
        "name",
        "own_is_finite",
        "parameter",
        "reduced",
        "repeats",
        "rest",
        "result_is_finite",
        "scattered",
        "twins",
    )

    def __init__(self, name: str, parameter: torch.Tensor) -> None:
        self.name = name
        self.parameter = parameter
        self.bucket: Bucket | None = None
        # It holds something that the other ranks have not been sent.
        self.fresh = False
        # The `.grad` that was last reduced; any other tensor there was put there by the user.
        self.reduced: torch.Tensor | None = None
        self.last_pass = 0
        self.arrival = 0  # rises with each gradient that autograd delivers; 0 before the first
        # One backward pass has delivered it twice, as reentrant checkpointing does with shared
        # weights, so it is final only when the pass ends.
        self.repeats = False
        self.own_is_finite = True
        self.result_is_finite = True
        # The same gradient, as other optimizers that sum it know it. They must not sum it again.
        self.twins: list[Gradient] = []
        # The `.grad` of which this rank has only its own stretch.
        self.scattered: weakref.ref[torch.Tensor] | None = None
        self.held = Carry()  # the sum of the steps since the last update
        self.merge = Merge.NOT_YET
        self.rest = Carry()  # what compression has not sent yet

    def tell_twins(self) -> None:
        for twin in self.twins:
            twin.fresh, twin.reduced = self.fresh, self.reduced
            twin.own_is_finite, twin.result_is_finite = self.own_is_finite, self.result_is_finite

    def undo_sum(self, size: int) -> None:
        """Leaves this rank its share of a finished sum, which can then be summed again."""
        if self.reduced is not None and self.reduced is self.parameter.grad:
            self.reduced.detach().div_(size)
            self.fresh = True
        self.reduced = None
        for twin in self.twins:
            twin.reduced = None
