"""Two language models, each with its text and the way it is trained."""

from __future__ import annotations

import copy
import dataclasses
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from corpus import training_and_held_out


@dataclasses.dataclass(frozen=True)
class Task:
    make: Callable[[], nn.Module]  # a model from tokens to the logits of the next ones
    training: Tensor  # tokens
    held_out: Tensor
    context: int  # tokens of a window
    batch: int  # windows of a rank
    held_out_windows: int
    peak_rate: float
    evaluations: int  # in a run, of which the last is at its end


class CharacterModel(nn.Module):
    def __init__(self, characters: int, context: int, width: int = 96, layers: int = 2) -> None:
        super().__init__()
        self.characters = nn.Embedding(characters, width)
        self.positions = nn.Embedding(context, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, 4, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, characters))
        self._mask = nn.Transformer.generate_square_subsequent_mask(context)
        for embedding in (self.characters, self.positions):
            nn.init.normal_(embedding.weight, std=0.1)

    def forward(self, tokens: Tensor) -> Any:
        hidden = self.characters(tokens) + self.positions.weight
        for layer in self.layers:
            hidden = layer(hidden, self._mask, is_causal=True)
        return self.head(hidden)


class Logits(nn.Module):
    """Around a model of Hugging Face's."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Any:
        return self.model(tokens, use_cache=False).logits


def small() -> Task:
    training, held_out = (torch.tensor(list(each.encode())) for each in training_and_held_out())
    context = 32
    return Task(
        lambda: CharacterModel(128, context),
        training,
        held_out,
        context,
        batch=8,
        held_out_windows=256,
        peak_rate=2e-3,
        evaluations=10,
    )


def load_distilgpt2(download: bool) -> tuple[Any, Any]:
    """The tokenizer and the model. Ranks reach no hub, so they find them in its cache."""
    transformers = importlib.import_module("transformers")
    tokenizer, model = (
        kind.from_pretrained("distilbert/distilgpt2", local_files_only=not download)
        for kind in (transformers.AutoTokenizer, transformers.AutoModelForCausalLM)
    )
    return tokenizer, model.eval()  # with no dropout


def distilgpt2() -> Task:
    tokenizer, model = load_distilgpt2(download=False)
    training, held_out = (torch.tensor(tokenizer.encode(each)) for each in training_and_held_out())
    return Task(
        lambda: Logits(copy.deepcopy(model)),
        training,
        held_out,
        context=32,
        batch=2,
        held_out_windows=64,
        peak_rate=1e-4,
        evaluations=1,
    )


TASKS = {"small": small, "distilgpt2": distilgpt2}
