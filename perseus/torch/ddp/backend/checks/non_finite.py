"""PERSEUS_ALLREDUCE_NANCHECK for gradients that the program sums itself.

What goes into a sum tells where a NaN came from. Only what is in `.grad` at the step decides
whether that raises: the sum may have been of something else, or the program may have mended it.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import gc
import math
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from perseus._core import Kind
from perseus.torch.ddp.backend.checks import sharing
from perseus.torch.ddp.backend.checks.sharing import Groups
from perseus.torch.ddp.backend.membership import Membership
from perseus.torch.optim import extensions
from perseus.torch.reducer import nan_check
from perseus.torch.reducer.gradient import elements

_MOST_SUMS = 1 << 14  # that are remembered between two steps

_Range = tuple[torch.Tensor, torch.Tensor]
_Stage = tuple[int, str]  # the place of a group among a rank's, and the kind of collective


class _Sum(NamedTuple):
    group: weakref.ref[Membership]  # a destroyed group must let go of its store
    kind: Kind
    range: _Range


class _Place(NamedTuple):
    """Of a sum among those of a rank since the last step."""

    overall: int
    in_stage: int  # which is the same on all ranks of the group


class _Origin(NamedTuple):
    """What a rank has put into the sums since the last step."""

    spoiled: dict[_Stage, _Place]  # of each stage's first input that was not finite
    may_overflow: bool


@dataclasses.dataclass(frozen=True)
class _Suspicion:
    """It holds for each optimizer until one of its steps has passed the check."""

    groups: Sequence[weakref.ref[Membership]]
    origin: _Origin
    cleared: weakref.WeakSet[Any] = dataclasses.field(default_factory=weakref.WeakSet)


class NanCheck:
    def __init__(self) -> None:
        self._sums: collections.deque[_Sum] = collections.deque(maxlen=_MOST_SUMS)
        self._suspicion: _Suspicion | None = None

    def note_sum(self, group: Membership, kind: Kind, inputs: Sequence[torch.Tensor]) -> None:
        ranges = filter(None, map(_range_of, inputs))
        self._sums.extend(_Sum(weakref.ref(group), kind, each) for each in ranges)

    def before_update(self, optimizer: Any, groups: Groups) -> None:
        """`groups` are those that have summed something since the last step of any optimizer."""
        spoiled, origin = _spoiled_parameters(optimizer), self._review(groups)
        if groups and _on_any_rank(bool(spoiled) or any(origin), "NaN check", groups)[0]:
            self._suspicion = _Suspicion(list(map(weakref.ref, groups)), origin)
        suspicion = self._suspicion
        if suspicion is None or optimizer in suspicion.cleared:
            suspicion = _Suspicion((), origin)
        suspected = [group for each in suspicion.groups if (group := each())]
        is_found, present = _on_any_rank(bool(spoiled), "search for the NaN", suspected)
        if is_found:
            own = {dist.get_rank(): (_names_of(spoiled), suspicion.origin)}
            nan_check.raise_if_any(_blame(sharing.gather(own, "report of the NaN", present)))
        suspicion.cleared.add(optimizer)

    def _review(self, groups: Groups) -> _Origin:
        sums = [self._sums.popleft() for _ in range(len(self._sums))]
        spoiled: dict[_Stage, _Place] = {}
        counts: collections.Counter[_Stage] = collections.Counter()
        may_overflow = False
        for number, (each, peak) in enumerate(zip(sums, _peaks([each.range for each in sums]))):
            if (group := each.group()) is None or group not in groups:
                continue
            stage = groups.index(group), each.kind.name
            counts[stage] += 1
            if not math.isfinite(peak):
                spoiled.setdefault(stage, _Place(number, counts[stage]))
            # Later groups add to the sum, so all ranks of the job count.
            may_overflow |= peak * dist.get_world_size() > torch.finfo(each.range[0].dtype).max
        return _Origin(spoiled, may_overflow)


def _range_of(tensor: torch.Tensor) -> _Range | None:
    """On the tensor's device, so that the host does not wait. A NaN shows in both ends."""
    own = elements(getattr(tensor, "to_local", tensor.detach)().detach())
    own = torch.view_as_real(own.resolve_conj()) if own.is_complex() else own
    return torch.aminmax(own.float() if own.element_size() == 1 else own) if own.numel() else None


def _peaks(ranges: Sequence[_Range]) -> list[float]:
    """The largest magnitudes, with one read for each device and type."""
    places: dict[Hashable, list[int]] = {}
    for index, (least, _) in enumerate(ranges):
        places.setdefault((least.device, least.dtype), []).append(index)
    peaks: dict[int, float] = {}
    for indices in places.values():
        ends = torch.stack([end for index in indices for end in ranges[index]])
        peaks.update(zip(indices, ends.view(-1, 2).abs().amax(1).tolist()))
    return [peaks[index] for index in range(len(ranges))]


def _spoiled_parameters(optimizer: Any) -> dict[int, torch.Tensor]:
    """By their place in the optimizer. None count in a step that GradScaler has it skip."""
    parameters = [] if extensions.is_skipped(optimizer) else extensions.parameters_of(optimizer)
    found = (
        (n, _range_of(each.grad)) for n, each in enumerate(parameters) if each.grad is not None
    )
    ranges = {number: each for number, each in found if each}
    peaks = zip(ranges, _peaks(list(ranges.values())))
    return {number: parameters[number] for number, peak in peaks if not math.isfinite(peak)}


def _on_any_rank(is_so: bool, name: str, groups: Groups) -> tuple[bool, Groups]:
    flag = torch.tensor([is_so], dtype=torch.float64, device="cpu")
    present = sharing.maximum(flag, name, groups)
    return bool(flag), present


def _names_of(parameters: dict[int, torch.Tensor]) -> list[tuple[int, str]]:
    """An optimizer does not know its model. That is searched for, as this precedes an error."""
    names: dict[int, str] = {}
    for module in gc.get_objects() if parameters else ():
        if issubclass(type(module), torch.nn.Module):
            with contextlib.suppress(AttributeError):  # one that was never initialised
                for name, each in torch.nn.Module.named_parameters(module):
                    names[id(each)] = max(name, names.get(id(each), ""), key=len)  # the outermost
    return [
        (number, names.get(id(each), f"parameter {number} of the optimizer"))
        for number, each in parameters.items()
    ]


def _blame(reports: dict[int, tuple[list[tuple[int, str]], _Origin]]) -> dict[str, set[int]]:
    """Only the first sum that had such inputs counts, since ranks may pass its result on."""
    origins = {rank: origin for rank, (_, origin) in reports.items()}
    firsts = [(n, stage) for each in origins.values() for stage, n in each.spoiled.items()]
    if firsts:
        stage = min(firsts)[1]
        places = {r: x.spoiled[stage].in_stage for r, x in origins.items() if stage in x.spoiled}
        first = min(places.values())
        culprits = {rank for rank, place in places.items() if place == first}
    elif any(each.may_overflow for each in origins.values()):
        culprits = set()
    else:  # it has not come through a sum
        culprits = {rank for rank, (names, _) in reports.items() if names}
    return {name: culprits for _, name in sorted(x for names, _ in reports.values() for x in names)}
