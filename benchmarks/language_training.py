"""Trains a language model with AdamW. A seed fixes the first weights and all batches."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from language_models import Task
from sides import Side
from timing import WORLD
from training import check_that_ranks_agree

WARM_UP = 0.1  # of the steps


def _share_of_peak_rate(progress: float) -> float:
    if progress < WARM_UP:
        return progress / WARM_UP
    return (1 + math.cos(math.pi * (progress - WARM_UP) / (1 - WARM_UP))) / 2


class LanguageTraining:
    def __init__(self, side: Side, task: Task, seed: int) -> None:
        self._side, self._task = side, task
        torch.manual_seed(seed)
        model = task.make()
        plain = torch.optim.AdamW(model.parameters(), task.peak_rate, (0.9, 0.95), fused=True)
        self._model, self._optimizer = side.distribute(model, plain)
        self._generator = torch.Generator().manual_seed(seed)

    def _windows(self, tokens: Tensor, stride: int) -> Tensor:
        return tokens.unfold(0, self._task.context + 1, stride)

    def _loss(self, windows: Tensor) -> Tensor:
        logits = self._model(windows[:, :-1])
        return cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())

    def step(self) -> None:
        windows = self._windows(self._task.training, 1)
        shape = WORLD.size, self._task.batch
        chosen = torch.randint(len(windows), shape, generator=self._generator)[WORLD.rank]
        self._optimizer.zero_grad()
        self._loss(windows[chosen]).backward()
        self._optimizer.step()

    @torch.no_grad()
    def held_out_loss(self) -> float:
        """Of this rank's own weights, on windows that are spread over the held-out text."""
        tokens, count = self._task.held_out, self._task.held_out_windows
        windows = self._windows(tokens, len(tokens) // count)[:count]
        return sum(float(self._loss(each)) * len(each) for each in windows.split(16)) / count

    def train(self, steps: int) -> list[tuple[int, float]]:
        """A whole schedule. Returns the held-out loss after some of its steps, and the last."""
        evaluations = self._task.evaluations
        evaluated = {steps * each // evaluations for each in range(1, evaluations)}
        curve = []
        for step in range(1, steps + 1):
            share = _share_of_peak_rate((step - 0.5) / steps)
            self._optimizer.param_groups[0]["lr"] = share * self._task.peak_rate
            self.step()
            if step in evaluated:
                curve.append((step, self.held_out_loss()))
        self._side.finish(self._optimizer)  # only now, as it changes the course of local steps
        check_that_ranks_agree(self._model)
        return [*curve, (steps, self.held_out_loss())]
