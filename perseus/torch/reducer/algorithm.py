"""The interface of a bucket algorithm, which says how a bucket is reduced."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from perseus import _core
from perseus._core import Compress, DType
from perseus.settings import Settings
from perseus.torch import cuda
from perseus.torch.ops.options import ReduceOptions
from perseus.torch.reducer import noise
from perseus.torch.reducer.config import Choice, Link, ReducerConfig
from perseus.torch.reducer.fp16_watch import Fp16Watch
from perseus.torch.reducer.gradient import REDUCED, Gradient, PartialResult
from perseus.torch.reducer.step_state import Context

Tensors = Sequence[torch.Tensor]
Streams = Collection[tuple[int, int]]  # each with its GPU first


class Neighbourhood(NamedTuple):
    """Where on its GPUs a gradient is, in terms that are the same on all ranks."""

    home: int | None  # see Gradient
    other_gpus: tuple[int | None, ...]  # for each rank that has several; None is its first


@dataclasses.dataclass(frozen=True)
class Member:
    """A gradient as it was planned, with the type and the layout that all ranks send it in."""

    gradient: Gradient
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    gpu: int | None
    neighbourhood: Neighbourhood | None  # None on the host
    is_sparse: bool  # on all ranks
    forms: frozenset[tuple[torch.dtype, bool]]  # the types that ranks have it in, and if sparse

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    @property
    def is_on_first_gpus(self) -> bool:
        return self.neighbourhood is not None and set(self.neighbourhood.other_gpus) <= {None}

    @functools.cached_property
    def noise(self) -> int:
        return noise.of(self.gradient.name)

    def fits(self, grad: torch.Tensor) -> bool:
        is_known = (grad.dtype, grad.is_sparse) in self.forms
        return is_known and grad.shape == self.shape and grad.device == self.device

    def empty(self, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=dtype, device=self.device)


class Places(NamedTuple):
    """Where tensors are in memory."""

    sources: list[int]
    targets: list[int]
    counts: list[int]


@dataclasses.dataclass
class Batch:
    """One reduction of those of a bucket's members that some rank has a gradient for.

    An algorithm reads `sources` and writes `targets`, which may be the same tensors. Unless it is
    sparse, they have the planned layout. It lists by index what was not finite.
    """

    members: Sequence[Member]
    sources: Tensors
    targets: list[torch.Tensor]
    streams: Streams  # that may still be writing the sources
    places: Places | None = None  # of the two, if the bucket has found that out already
    bad_sources: Collection[int] = ()
    bad_targets: Collection[int] = ()
    partial: PartialResult | None = None  # if the targets have only this rank's shard


class BucketAlgorithm:
    """Each bucket has an instance. All ranks make the same calls on it, and must get the same bits.

    What `start` submits may be withdrawn and started again, so it must change nothing that lasts.
    """

    is_sparse = False  # it takes sparse gradients, and no others
    is_fused = True  # or else each gradient is a bucket of its own
    overlaps = True  # it may start during backward, and then sets `handle`
    is_native = False  # it runs no torch operation, and its result is final once `handle` is done

    def __init__(
        self, context: Context, name: str, members: Sequence[Member], choice: Choice
    ) -> None:
        self.context, self.name, self.members = context, name, members
        self.channel, self.gpu = context.comm.channel, members[0].gpu
        self.is_in_order = False  # all ranks launch it at the same point, so it needs no ticket
        self.watch: Fp16Watch | None = None
        self.parameter_names = [each.gradient.name for each in members]  # for the timeline
        self._choice = choice
        self.choose_options()
        self.dtype = self.options.for_type(members[0].dtype).dtype  # of sources and targets
        self.handle: _core.Handle | None = None

    def choose_options(self) -> None:
        self.usual_options = self.options = options_for(self.context, self.members[0], self._choice)

    @property
    def casts_to_fp16(self) -> bool:
        options, context = self.usual_options, self.context
        spans_hosts = context.job.placement.count_hosts(context.comm.ranks) > 1
        is_cast = options.compress == Compress.EVERYWHERE or (options.compresses and spans_hosts)
        is_fp16 = options.compressed_type == DType.float16 and not options.block_bits
        return is_cast and is_fp16 and self.dtype is torch.float32

    @classmethod
    def accepts(cls, context: Context, member: Member, members: Sequence[Member]) -> bool:
        """Whether to reduce `member`, which is one of `members`. All ranks must answer alike."""
        raise NotImplementedError

    @classmethod
    def conflict(cls, settings: Settings, config: ReducerConfig) -> str | None:
        """Why a setting that asks for this algorithm cannot be honoured."""
        return None

    def start(self, batch: Batch) -> None:
        raise NotImplementedError

    def advance(self, batch: Batch) -> bool:
        """When `handle` is done. Returns whether it has started a further operation."""
        return False

    def finalize(self, batch: Batch) -> None:
        """When the last operation is done. Afterwards the targets hold the results."""

    @classmethod
    def end_round(cls, context: Context, batches: Sequence[Batch]) -> None:
        """When all of a round's buckets of this class are final, and `.grad` has their results."""

    def is_due(self, gradient: Gradient) -> bool:
        """Whether earlier steps have left something to send, though this one has no gradient."""
        return False

    def state_dict(self) -> dict[str, torch.Tensor]:
        """What it hands from one step to the next."""
        return {}

    def on_wire(self) -> list[tuple[Gradient, torch.Tensor]]:
        """The sums that the last round brought, for the automatic scale."""
        gradients = (member.gradient for member in self.members)
        return [(g, g.result) for g in gradients if g.status is REDUCED and g.result is not None]

    def allreduce(
        self,
        sources: Tensors,
        targets: Tensors,
        suffix: str = "",
        streams: Streams = (),
        places: Places | None = None,
        members: Sequence[Member] = (),
    ) -> None:
        """Sets `handle` to one operation on tensors of one type, which have no gaps.

        Each is rounded with the noise of its member: of those given, or else of the bucket's.
        """
        reduction = self.options.for_type(sources[0].dtype)
        place, owners = None, (sources, targets)
        if self.gpu is not None:
            place = self.place(streams)
            # Aliases hold on to the memory even if a gradient is given other data.
            owners = [x.detach() for x in sources], [x.detach() for x in targets]
        places = places or Places(
            addresses_of(sources),
            addresses_of(targets),
            [x.numel() * reduction.parts for x in sources],
        )
        name = self.name + suffix
        noises = self.noises(members or self.members, len(sources))
        if self.watch and self.options.compresses:
            self.watch.look(name, sources, self.options)
        self.handle = self.channel.allreduce_bucket(
            reduction.core,
            name,
            *places,
            noises,
            place,
            owners,
            self.is_in_order,
            self.parameter_names,
        )

    def noises(self, members: Sequence[Member], count: int) -> list[int]:
        """None for a format that rounds to the nearest."""
        if not 0 < self.options.block_bits < 16:
            return []
        cycle, number = itertools.cycle(members), self.context.step.rounds
        return [noise.in_round(each.noise, number) for each in itertools.islice(cycle, count)]

    def place(self, streams: Streams) -> tuple[int, list[int]] | None:
        """The bucket's GPU, with the current stream and those of `streams` that are on it."""
        if self.gpu is None:
            return None
        own = (stream for gpu, stream in streams if gpu == self.gpu)
        return self.gpu, list({*own, cuda.current_stream(self.gpu)})


def options_for(context: Context, member: Member, choice: Choice) -> ReduceOptions:
    job, link = context.job, Link.HOST
    if member.gpu is not None and context.gpu_lanes:
        ranks = context.comm.ranks
        link = Link.NCCL_ON_RDMA if job.placement.count_hosts(ranks) > 1 else Link.NCCL_IN_HOST
        link = Link.NCCL_ON_TCP if job.gpu.crosses_tcp(ranks) else link
    return context.config.bucket_options(
        job.settings, member.dtype, link, choice, context.step.wire_bits
    )


def runs_of(members: Sequence[Member], tensors: Tensors) -> list[slice]:
    """Runs of tensors that follow each other in one of DDP's buckets, and so do on all ranks."""
    homes = [member.gradient.home for member in members]
    starts = [
        index
        for index, (before, tensor) in enumerate(zip(tensors, tensors[1:]), 1)
        if homes[index] is None
        or homes[index] != homes[index - 1]
        or tensor.data_ptr() != before.data_ptr() + before.nbytes
    ]
    return list(map(slice, [0, *starts], [*starts, len(tensors)]))


def addresses_of(tensors: Tensors) -> list[int]:
    return list(map(torch.Tensor.data_ptr, tensors))


ALGORITHMS: list[type[BucketAlgorithm]] = []


def register(algorithm: type[BucketAlgorithm]) -> None:
    """Of the algorithms that accept a gradient, the last one to be registered gets it."""
    ALGORITHMS.append(algorithm)


def choose(context: Context, member: Member, members: Sequence[Member]) -> type[BucketAlgorithm]:
    able = [each for each in ALGORITHMS if each.is_sparse == member.is_sparse]
    asked = reversed(able) if context.comm.size > 1 else ()
    return next((each for each in asked if each.accepts(context, member, members)), able[0])
