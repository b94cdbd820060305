"""PERSEUS_WIRE_BITS=auto: the widest format in which the gradients cross while backward runs."""

from __future__ import annotations

import math
import time

import torch

from perseus import log
from perseus._core import Compress, ReduceOp
from perseus.runtime import stats
from perseus.settings import AUTO
from perseus.torch.compat import autograd
from perseus.torch.ops import collectives
from perseus.torch.ops.options import ReduceOptions
from perseus.torch.reducer.layout import BucketLayout
from perseus.torch.reducer.step_state import Context

_ROUNDS = 3  # the first passes are slower than later ones
_MOST_PROBED = 1 << 21  # elements
_TRIES = 3
_MINIMUM = ReduceOptions(ReduceOp.MIN)


class AutomaticBits:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._began: float | None = None
        self._backward = math.inf  # seconds, of the quickest pass
        autograd.observe(self._note_backward)

    @staticmethod
    def is_needed(context: Context) -> bool:
        settings, hosts = (
            context.job.settings,
            context.job.placement.count_hosts(context.comm.ranks),
        )
        is_open = settings.wire_bits == AUTO and context.step.wire_bits is None
        return is_open and hosts > 1 and context.config.uses_blocks(settings)

    def _note_backward(self, _: autograd.Backward) -> None:
        self._began = time.perf_counter()

    def note_vote(self) -> None:
        """The first one after a pass comes before this rank has waited for anything."""
        began, self._began = self._began, None
        if began is not None:
            self._backward = min(self._backward, time.perf_counter() - began)

    def after_round(self, layout: BucketLayout) -> int | None:
        """All ranks call this. Returns their choice, once it is made."""
        context = self._context
        if context.step.rounds < _ROUNDS:
            return None
        backward = self._least(self._backward)
        backward = backward if math.isfinite(backward) else 0.0  # gradients that were set by hand
        found = {16: self._time_link(16, layout)}
        if found[16] <= backward:
            found[32] = self._time_link(32, layout)
        bits = max((each for each, seconds in found.items() if seconds <= backward), default=8)
        stats.note_choice("wire_bits", bits)
        if context.comm.index == 0:
            times = " and ".join(f"{1e3 * s:.1f} ms in {each} bits" for each, s in found.items())
            line = (
                f"perseus: {context.label}: PERSEUS_WIRE_BITS=auto chose {bits} bits: backward "
                f"takes {1e3 * backward:.1f} ms, and the link {times}"
            )
            log.info(line)
        return bits

    def _time_link(self, bits: int, layout: BucketLayout) -> float:
        """For all gradients, from a sum of part of their size."""
        count = max(min(layout.total_count, _MOST_PROBED), 1)
        probe = torch.zeros(count, dtype=torch.float32, device=layout.device)
        options = ReduceOptions()
        if bits < 32:
            options = ReduceOptions(compress=Compress.BETWEEN_HOSTS, block_bits=bits)
        name, times = f"{self._context.label}.link", []
        for _ in range(_TRIES):
            began = time.perf_counter()
            collectives.allreduce(probe, name, options, True, True, self._context.comm)
            layout.wait_for_gpus()
            times.append(time.perf_counter() - began)
        # A link that has been idle lets a burst through, and the first try also waits for others.
        return self._least(min(times[1:])) * layout.total_count / count

    def _least(self, seconds: float) -> float:
        table = torch.tensor([seconds], dtype=torch.float64, device="cpu")
        name, comm = f"{self._context.label}.seconds", self._context.comm
        collectives.allreduce(table, name, _MINIMUM, in_place=True, wait=True, comm=comm)
        return float(table)
