"""A training step on one side, and the checks that it is right."""

from __future__ import annotations

import zlib
from typing import Any

import torch
from torch.nn.functional import mse_loss

from sides import Side
from timing import WORLD, Call, largest
from workloads import MODELS


def _whole(grad: Any) -> Any:
    """FSDP's are in shards, which all ranks gather together."""
    return grad.full_tensor() if hasattr(grad, "full_tensor") else grad


def check_that_ranks_agree(model: torch.nn.Module) -> None:
    checksum = 0
    for parameter in model.parameters():
        checksum = zlib.crc32(parameter.detach().numpy().tobytes(), checksum)
    if largest(checksum) != checksum:
        raise AssertionError("the weights differ between ranks")


class Training:
    def __init__(self, side: Side, name: str) -> None:
        self._side, self._workload = side, MODELS[name]
        self._model = self._workload.build()
        plain = torch.optim.SGD(self._model.parameters(), lr=0.0)
        self._module, self._optimizer = side.distribute(self._model, plain)
        self._inputs, self._targets = self._workload.batch(WORLD.rank)

    def step(self) -> None:
        self._optimizer.zero_grad()
        mse_loss(self._module(self._inputs), self._targets).backward()
        self._optimizer.step()

    def ready(self, tolerance: float | None) -> Call:
        """Checks the gradients once the library has settled on its buckets."""
        for _ in range(2 + self._side.warm_steps):
            self.step()
        if tolerance:
            grads = [_whole(parameter.grad) for parameter in self._model.parameters()]
            if WORLD.rank == WORLD.size - 1:
                self._check_against_one_process(grads, tolerance)
        self._optimizer.param_groups[0]["lr"] = 0.01
        largest(0)
        return self.step

    def _check_against_one_process(self, grads: list[torch.Tensor], tolerance: float) -> None:
        reference = self._workload.build()
        inputs, targets = map(torch.cat, zip(*map(self._workload.batch, range(WORLD.size))))
        mse_loss(reference(inputs), targets).backward()
        for found, (name, expected) in zip(grads, reference.named_parameters()):
            assert expected.grad is not None
            # The first layers of `deep` have gradients that all but vanish.
            if not (found - expected.grad).norm() <= tolerance * expected.grad.norm() + 1e-12:
                raise AssertionError(f"wrong gradient of {name}")

    def finish(self) -> None:
        self._side.finish(self._optimizer)
        check_that_ranks_agree(self._model)
        if not all(parameter.isfinite().all() for parameter in self._model.parameters()):
            raise AssertionError("the weights are not finite")
