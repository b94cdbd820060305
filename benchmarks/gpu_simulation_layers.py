"""The layers of BERT-large and ResNet-50, in the order of forward."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple


class Layer(NamedTuple):
    shapes: list[tuple[int, ...]]  # of its parameters
    multiplications: int = 0  # in forward, for one sample


def _linear(inputs: int, outputs: int, rows: int) -> Layer:
    return Layer([(outputs, inputs), (outputs,)], inputs * outputs * rows)


def _norm(width: int) -> Layer:
    return Layer([(width,), (width,)])


def _convolution_and_norm(inputs: int, outputs: int, kernel: int, side: int) -> list[Layer]:
    weights = outputs * inputs * kernel**2
    return [Layer([(outputs, inputs, kernel, kernel)], weights * side**2), _norm(outputs)]


def _bert_large() -> Iterator[Layer]:
    """With the heads for pre-training, which predict 15% of the tokens."""
    width, tokens, words = 1024, 512, 30522
    masked = round(0.15 * tokens)
    yield from (Layer([(rows, width)]) for rows in (words, 2, tokens))
    yield _norm(width)
    for _ in range(24):
        yield from [_linear(width, width, tokens)] * 3
        yield Layer([], 2 * tokens**2 * width)  # attention
        yield from (_linear(width, width, tokens), _norm(width))
        yield from (_linear(width, 4 * width, tokens), _linear(4 * width, width, tokens))
        yield _norm(width)
    yield _linear(width, width, 1)
    yield from (_linear(width, width, masked), _norm(width))
    yield Layer([(words,)], width * words * masked)  # its weight is the first layer's
    yield _linear(width, 2, 1)


def _resnet_50() -> Iterator[Layer]:
    yield from _convolution_and_norm(3, 64, 7, 112)
    inputs, side_before = 64, 56
    for width, blocks, side in ((64, 3, 56), (128, 4, 28), (256, 6, 14), (512, 3, 7)):
        for block in range(blocks):
            yield from _convolution_and_norm(inputs, width, 1, side_before)
            yield from _convolution_and_norm(width, width, 3, side)
            yield from _convolution_and_norm(width, 4 * width, 1, side)
            if block == 0:
                yield from _convolution_and_norm(inputs, 4 * width, 1, side)
            inputs, side_before = 4 * width, side
    yield _linear(inputs, 1000, 1)


LAYERS = {"BERT-large": list(_bert_large()), "ResNet-50": list(_resnet_50())}
