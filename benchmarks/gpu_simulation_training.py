"""A model and an optimizer that compute nothing, and keep a GPU busy for as long as real ones.

No weight or gradient is ever written or read, so they take no memory.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from gpu_simulation_device import Device
from gpu_simulation_layers import LAYERS, Layer
from gpu_simulation_plan import FORWARD_SHARE, MEMORY_BYTES_PER_SECOND, TRAININGS


class _TimedLayer(nn.Module):
    def __init__(self, layer: Layer, device: Device, seconds: float) -> None:
        super().__init__()
        self.shapes, self.device, self.seconds = layer.shapes, device, seconds
        self.weights = nn.ParameterList(torch.empty(shape) for shape in layer.shapes)
        self._inputs = list(self.weights)  # a ParameterList is slow to read

    def compute(self, share: float) -> None:
        if self.seconds:
            self.device.compute(share * self.seconds)

    def forward(self, token: torch.Tensor) -> Any:
        return _TimedFunction.apply(self, token, *self._inputs)


class _TimedFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, layer: _TimedLayer, token: torch.Tensor, *_: Any) -> torch.Tensor:
        context.layer = layer
        layer.compute(FORWARD_SHARE)
        return torch.empty_like(token)

    @staticmethod
    def backward(context: Any, *tokens: torch.Tensor) -> Any:
        context.layer.compute(1 - FORWARD_SHARE)
        return None, *tokens, *map(torch.empty, context.layer.shapes)


class _TimedOptimizer(torch.optim.Optimizer):
    def __init__(self, parameters: Iterable[Any], device: Device, seconds: float) -> None:
        super().__init__(parameters, {})
        self._device, self._seconds = device, seconds

    def step(self, closure: Any = None) -> Any:
        self._device.compute(self._seconds)


def build(name: str, device: Device) -> tuple[nn.Module, torch.optim.Optimizer]:
    layers, training = LAYERS[name], TRAININGS[name]
    seconds_each = training.seconds / sum(layer.multiplications for layer in layers)
    model = nn.Sequential(
        *(_TimedLayer(x, device, x.multiplications * seconds_each) for x in layers)
    )
    update_bytes = training.update_bytes * sum(each.numel() for each in model.parameters())
    return model, _TimedOptimizer(
        model.parameters(), device, update_bytes / MEMORY_BYTES_PER_SECOND
    )


def forward_and_backward(model: nn.Module) -> None:
    model(torch.empty(())).backward()
