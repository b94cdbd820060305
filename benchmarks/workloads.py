"""What is measured: message sizes and models."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import torch
from torch import nn

MESSAGE_BYTES = {"4 B": 4, "64 KiB": 64 << 10, "1 MiB": 1 << 20, "64 MiB": 64 << 20}

# How far a gradient may be from that of one process, as a share of its norm.
EXACT, IN_16_BITS, IN_8_BITS, IN_4_BITS = 1e-4, 5e-2, 5e-2, 0.5


@dataclasses.dataclass(frozen=True)
class Model:
    make: Callable[[], nn.Module]
    batch_shape: tuple[int, ...]

    def build(self) -> nn.Module:
        torch.manual_seed(0)
        return self.make()

    def batch(self, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
        generator = torch.Generator().manual_seed(1 + rank)
        inputs, targets = torch.randn((2, *self.batch_shape), generator=generator)
        return inputs, targets


def _stack(layers: int, width: int) -> Model:
    def make() -> nn.Module:
        pairs = [(nn.Linear(width, width), nn.Tanh()) for _ in range(layers)]
        return nn.Sequential(*(module for pair in pairs for module in pair))

    return Model(make, (8, width))


def _transformer() -> nn.Module:
    layers = [nn.TransformerEncoderLayer(512, 8, 2048, 0.0, batch_first=True) for _ in range(6)]
    return nn.Sequential(*layers)


MODELS = {
    "wide": _stack(6, 2048),
    "slim": _stack(6, 1024),
    "deep": _stack(200, 64),
    "transformer": Model(_transformer, (2, 16, 512)),
}
