"""The factors by which losses are multiplied, so that small gradients survive in FP16."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch

from perseus.torch.compat import grad_scaler
from perseus.torch.reducer import loss_scale

DYNAMIC = "dynamic"

_FIRST_SCALE = 2.0**16
_STEPS_TO_GROW = 2000


class Scales:
    """A dynamic one halves at an overflow, and doubles after many steps with none."""

    def __init__(self, scale: float | str, count: int, least: float | None, most: float) -> None:
        if isinstance(scale, str) and scale != DYNAMIC:
            raise ValueError(f'loss_scale is {scale!r}; it must be a number or "{DYNAMIC}"')
        named = {"loss_scale": scale, "min_loss_scale": least, "max_loss_scale": most}
        for name, value in named.items():
            if value not in (DYNAMIC, None) and not 0 < value < math.inf:  # type: ignore[operator]
                raise ValueError(f"{name} is {value}; it must be above 0 and finite")
        if count < 1:
            raise ValueError(f"num_losses is {count}; it must be at least 1")
        if (least or 0) > most:
            raise ValueError(f"min_loss_scale is {least}, which is above max_loss_scale, {most}")
        self._least, self._most = (least or 0.0, most) if scale == DYNAMIC else (float(scale),) * 2
        self._values = [self._bounded(_FIRST_SCALE)] * count
        self._good_steps = [0] * count

    def _bounded(self, scale: float) -> float:
        return float(min(max(scale, self._least), self._most))

    def of(self, loss_id: int) -> float:
        if not 0 <= loss_id < len(self._values):
            raise ValueError(f"loss_id is {loss_id}, but num_losses is {len(self._values)}")
        return self._values[loss_id]

    @property
    def is_static(self) -> bool:
        return self._least == self._most

    def __len__(self) -> int:
        return len(self._values)

    def scale_loss(self, loss: torch.Tensor, loss_id: int = 0) -> torch.Tensor:
        """For a loop with no GradScaler. `step()` undoes it, and skips a step that overflows."""
        scale = self.of(loss_id)
        scaled = loss.float() * scale
        loss_scale.mark(scaled, lambda: scale, (self, loss_id))
        return scaled

    def note_step(self, loss_id: int, has_overflowed: bool) -> None:
        self._good_steps[loss_id] += 1
        if has_overflowed or self._good_steps[loss_id] >= _STEPS_TO_GROW:
            factor = 0.5 if has_overflowed else 2
            self._values[loss_id] = self._bounded(self._values[loss_id] * factor)
            self._good_steps[loss_id] = 0

    def bound(self, scaler: Any) -> None:
        """Holds a GradScaler, which goes on adapting by itself, to the same limits."""
        grad_scaler.bound(scaler, self._least, self._most)

    def state_dict(self) -> list[tuple[float, int]]:
        return list(zip(self._values, self._good_steps))

    def load_state_dict(self, saved: Iterable[tuple[float, int]]) -> None:
        for index, (value, good_steps) in zip(range(len(self._values)), saved):
            self._values[index], self._good_steps[index] = self._bounded(value), good_steps
