"""What of a state goes to disk, and how it comes back. All of it is read from the last commit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from perseus.errors import CheckpointError
from perseus.runtime import current
from perseus.torch.horovod.elastic import state as handlers
from perseus.torch.horovod.elastic.base import ObjectState, State
from perseus.torch.horovod.elastic.copies import copy_of
from perseus.torch.horovod.elastic.state import OptimizerStateHandler, StateDictHandler
from perseus.torch.optim import extensions

_ITSELF = "the state"  # which no keyword is called


def _has_state_dict(owner: Any) -> bool:
    return all(hasattr(type(owner), each) for each in ("state_dict", "load_state_dict"))


def _has_its_own_save(owner: Any) -> bool:
    return type(owner).save.__module__ not in (State.__module__, handlers.__name__)


class Contents:
    def __init__(self, state: Any) -> None:
        """Raises TypeError for a part that keeps its copy where Perseus cannot find it."""
        self._state = state
        every_handler = getattr(state, "_handlers", {}) if isinstance(state, ObjectState) else {}
        self._handlers = {k: h for k, h in every_handler.items() if isinstance(h, StateDictHandler)}
        self.optimizers = {
            name: each
            for name, each in self._handlers.items()
            if isinstance(each, OptimizerStateHandler)
        }
        self.doubts: list[str] = []
        self.facts: dict[str, str] = {}  # of the last save, since the model may change after it
        # The program's own classes, which are asked for a state_dict() at each commit.
        self._others: dict[str, Any] = {}
        self._of_others: dict[str, Any] = {}
        if not isinstance(state, State):
            raise TypeError(f"only a State can be saved to disk, and not a {type(state).__name__}")
        for name, owner in {_ITSELF: state, **every_handler}.items():
            self._classify(name, owner)
        if (variables := current.job().settings.state_variables) and self._has_ddp():
            self.doubts.append(f"under DDP, checkpoints lack the state of {variables[0]}")
        # A tensor may grow in training, so it is the shape at the start that tells a model.
        values = {
            name: _describe(each) if torch.is_tensor(each) else "a value"
            for name, each in self._values().items()
        }
        self._first_values: dict[str, str] = vars(state).setdefault("_first_values", values)

    def _classify(self, name: str, owner: Any) -> None:
        kind = type(owner).__name__
        advice = "state_dict() and load_state_dict()"
        if _has_state_dict(owner):
            self._others[name] = owner
        elif isinstance(owner, (ObjectState, StateDictHandler)):
            if _has_its_own_save(owner):
                self.doubts.append(
                    f"{kind} overrides save(); whatever more it keeps goes to disk only if it "
                    f"defines {advice}"
                )
        elif name != _ITSELF and _has_state_dict(owner.value):
            self._others[name] = _ValueOf(owner)
        else:
            raise TypeError(f"{kind} cannot be saved to PERSEUS_CHECKPOINT_DIR: define {advice}")

    def _has_ddp(self) -> bool:
        return any(isinstance(x.value, DistributedDataParallel) for x in self._handlers.values())

    def _values(self) -> dict[str, Any]:
        return self._state._saved_state if isinstance(self._state, ObjectState) else {}

    def note_save(self) -> None:
        own = {name: each.state_dict() for name, each in self._others.items()}
        self._of_others = copy_of(own, self._of_others)
        self.facts = self._find_facts()

    def change_of_model(self) -> str:
        """What would keep a program that starts as this one did from loading the last save."""
        first = vars(self._state).setdefault("_first_facts", self.facts)
        return "" if first == self.facts else _differing(first, self.facts)[0]

    def saved(self) -> dict[str, Any]:
        handled = {name: each.saved for name, each in self._handlers.items()}
        return {"handled": handled, "values": self._values(), "others": self._of_others}

    def load(self, saved: Mapping[str, Any]) -> None:
        for name, handler in self._handlers.items():
            handler.value.load_state_dict(saved["handled"][name])
        for name, value in saved["values"].items():
            setattr(self._state, name, value)
        for name, owner in self._others.items():
            owner.load_state_dict(saved["others"][name])

    def _parameters(self, name: str) -> dict[str, torch.Tensor]:
        """Those that are in that handler's state_dict()."""
        handler = self._handlers[name]
        if not isinstance(handler.value, torch.nn.Module):
            return {}
        named = handler.value.named_parameters(remove_duplicate=False)
        return {key: handler.saved[key] for key, _ in named if key in handler.saved}

    def mean_of(self, hosts: Sequence[tuple[int, Mapping[str, Any]]]) -> Mapping[str, Any]:
        """Changes the first of these to have the mean weights. Each counts for so many ranks."""
        first, total = hosts[0][1], sum(ranks for ranks, _ in hosts)
        for name in self._handlers:
            for key, like in self._parameters(name).items():
                if like.is_floating_point():
                    parts = (each["handled"][name][key].double() * ranks for ranks, each in hosts)
                    first["handled"][name][key].copy_(sum(parts) / total)
        return first

    def _find_facts(self) -> dict[str, str]:
        """What tells this state from another model's. A buffer may take any shape as it loads."""
        facts = self._first_values | {f"{name}.state_dict()": "there" for name in self._others}
        for name, handler in self._handlers.items():
            facts[name] = "there"
            if isinstance(handler.value, torch.nn.Module):
                facts |= {f"{name}.{key}": "a buffer" for key in handler.saved}
            facts |= {f"{name}.{key}": _describe(x) for key, x in self._parameters(name).items()}
        for name, handler in self.optimizers.items():
            facts[name] = type(extensions.plain_of(handler.value)).__name__
            for index, group in enumerate(handler.value.param_groups):
                shapes = [list(each.shape) for each in group["params"]]
                facts[f"{name}.param_groups[{index}]"] = f"of the shapes {shapes}"
        return facts

    def require_fit(self, theirs: Mapping[str, str]) -> None:
        for handler in self._handlers.values():
            if isinstance(handler.value, torch.nn.Module):
                handler.save()  # it may have changed since the state was made
        ours = self._find_facts()
        if differing := _differing(theirs, ours):
            key, more = differing[0], len(differing) - 1
            raise CheckpointError(
                f"it is from another model: {key!r} is {theirs.get(key, 'missing')[:200]} in it "
                f"and {ours.get(key, 'missing')[:200]} in this program"
                + (f", and {more} more differ" if more else "")
            )


def _differing(one: Mapping[str, str], other: Mapping[str, str]) -> list[str]:
    return [key for key in {**one, **other} if one.get(key) != other.get(key)]


def _describe(tensor: torch.Tensor) -> str:
    """With no device, which may change from run to run."""
    return f"{str(tensor.dtype).removeprefix('torch.')} of shape {list(tensor.shape)}"


class _ValueOf:
    """Whichever value a handler has at the time."""

    def __init__(self, handler: Any) -> None:
        self._handler = handler

    def __getattr__(self, name: str) -> Any:
        return getattr(self._handler.value, name)
