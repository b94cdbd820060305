"""Chooses bucket size, lanes and piece size by trying them in the first rounds.

On the host none of them changes a bit of a result, so the clock decides none.

Each challenger differs from the default in one of those. They take turns with it, since a
machine's speed drifts, and after each turn the ranks pool their times, so all decide alike.
"""

from __future__ import annotations

import dataclasses
import statistics

import torch

from perseus import log
from perseus._core import ReduceOp
from perseus.runtime import stats
from perseus.torch.ops import collectives
from perseus.torch.ops.options import ReduceOptions
from perseus.torch.reducer.config import Choice
from perseus.torch.reducer.layout import BucketLayout
from perseus.torch.reducer.step_state import Context
from perseus.transport.placement import count

_WARM_ROUNDS = 2
_TURNS = 5
_SIZE_FACTORS = (1 / 4, 4, 16)
_HOPELESS = 1.5  # times the default's time
# What a challenger has to gain. Short pieces gain less than the noise of five turns.
_MARGINS = {"size_factor": 0.03, "lanes": 0.03, "has_short_pieces": 0.0}
# Short pieces are tried only where this many bytes move this slowly.
_MANY_BYTES, _SLOW_BYTES_PER_SECOND = 1 << 20, 250e6

_DEFAULT, _SHORT = Choice(), Choice(has_short_pieces=True)
_MINIMUM = ReduceOptions(ReduceOp.MIN)


class Tuner:
    def __init__(self, context: Context, layout: BucketLayout) -> None:
        self._context, self._layout = context, layout
        self._lanes = context.gpu_lanes or context.job.settings.lanes
        self._challengers = self._list_challengers()
        self._turn = [_DEFAULT] * _WARM_ROUNDS if self._challengers else []
        self._own_seconds: list[float] = []
        self._seconds: dict[Choice, list[float]] = {}
        self._rounds = 0

    @property
    def is_over(self) -> bool:
        return not self._turn

    def _list_challengers(self) -> dict[Choice, str]:
        """With the field in which each differs."""
        job, layout = self._context.job, self._layout
        settings, found = job.settings, {}
        if not settings.bucket_count and settings.fusion_bytes is None:
            groupings = [layout.grouping(_DEFAULT)]
            for choice in (Choice(size_factor=factor) for factor in _SIZE_FACTORS):
                if layout.grouping(choice) not in groupings:
                    groupings.append(layout.grouping(choice))
                    found[choice] = "size_factor"
        is_pinned = settings.no_lane_tuning or (
            "lanes" in settings.given and "no_lane_tuning" not in settings.given
        )
        # A process set has one lane, and on two networks each lane has its own.
        if not (is_pinned or settings.two_networks) and self._context.comm is job.comms.world:
            most = min(self._lanes, len(layout.grouping(_DEFAULT)))
            fewer = sorted({1, self._lanes // 2} & set(range(1, most)))
            found.update({Choice(lanes=lanes): "lanes" for lanes in fewer})
        hosts = job.placement.count_hosts(self._context.comm.ranks)
        if hosts > 2 and not layout.gpus:  # or else a link carries a single flow
            found[_SHORT] = "has_short_pieces"
        return found

    def after_round(self, seconds: float) -> Choice:
        """All ranks call this. Returns the choice for the next round."""
        self._rounds += 1
        self._own_seconds.append(seconds)
        if len(self._own_seconds) == len(self._turn):
            self._end_turn()
        return self._turn[len(self._own_seconds)] if self._turn else self._conclude()

    def _end_turn(self) -> None:
        # The least time is that of the rank which came last, and so waited for no other.
        table = torch.tensor(self._own_seconds, dtype=torch.float64, device="cpu")
        name, comm = f"{self._context.label}.tuning", self._context.comm
        collectives.allreduce(table, name, _MINIMUM, in_place=True, wait=True, comm=comm)
        self._own_seconds = []
        if self._rounds == _WARM_ROUNDS:
            total = self._layout.total_bytes
            is_slow = _MANY_BYTES <= total < _SLOW_BYTES_PER_SECOND * float(table.min())
            if not is_slow:
                self._challengers.pop(_SHORT, None)
        else:
            for choice, seconds in zip(self._turn, table.tolist()):
                self._seconds.setdefault(choice, []).append(seconds)
            limit = _HOPELESS * statistics.median(self._seconds[_DEFAULT])
            self._challengers = {
                choice: field
                for choice, field in self._challengers.items()
                if min(self._seconds[choice]) < limit
            }
        goes_on = self._challengers and len(self._seconds.get(_DEFAULT, ())) < _TURNS
        self._turn = [_DEFAULT, *self._challengers] if goes_on else []

    def _conclude(self) -> Choice:
        ratios = {
            choice: statistics.median(
                own / usual for own, usual in zip(self._seconds[choice], self._seconds[_DEFAULT])
            )
            for choice in self._challengers
        }
        chosen = _DEFAULT
        for choice in sorted(ratios, key=ratios.__getitem__, reverse=True):
            field = self._challengers[choice]
            if ratios[choice] < 1 - _MARGINS[field]:
                chosen = dataclasses.replace(chosen, **{field: getattr(choice, field)})
        self._context.step.choice = chosen
        stats.note_choice("lanes", chosen.lanes or self._lanes)
        stats.note_choice("bucket_count", len(self._layout.grouping(chosen)))
        if self._context.comm.index == 0:
            log.info(self._describe(chosen))
        return chosen

    def _describe(self, chosen: Choice) -> str:
        buckets = len(self._layout.grouping(chosen))
        return (
            f"perseus: {self._context.label}: tuned in {self._rounds} rounds: "
            f"{count(buckets, 'bucket')} for {self._layout.total_bytes / 2**20:.1f} MiB, "
            + count(chosen.lanes or self._lanes, "lane")
            + (", short pieces" if chosen.has_short_pieces else "")
        )
