"""TorchState, and the handlers that save, restore and synchronise its parts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from perseus.torch.horovod import layouts
from perseus.torch.horovod.elastic.base import ObjectState
from perseus.torch.horovod.elastic.copies import copy_of
from perseus.torch.horovod.elastic.residuals import Residuals
from perseus.torch.horovod.elastic.sampler import ElasticSampler
from perseus.torch.horovod.functions import (
    broadcast_object,
    broadcast_optimizer_state,
    broadcast_parameters,
)
from perseus.torch.ops import objects
from perseus.torch.optim import extensions
from perseus.torch.optim.extensions import parameters_of
from perseus.torch.optim.substitution import Substitution
from perseus.torch.reducer.checkpoint import Part


class StateHandler:
    """Does for one value what a `State` does. See `set_handler_registry`."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def save(self) -> None:
        raise NotImplementedError(f"{type(self).__name__} does not define save()")

    def restore(self) -> None:
        raise NotImplementedError(f"{type(self).__name__} does not define restore()")

    def sync(self) -> None:
        raise NotImplementedError(f"{type(self).__name__} does not define sync()")

    def set_value(self, value: Any) -> None:
        self.value = value
        self.save()


class StateDictHandler(StateHandler):
    """Such as for a scheduler, which must stay tied to its own optimizer."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._saved = copy_of(value.state_dict())

    @property
    def saved(self) -> Any:
        return self._saved

    def save(self) -> None:
        self._saved = copy_of(self.value.state_dict(), self._saved)

    def restore(self) -> None:
        self.value.load_state_dict(copy_of(self._saved))  # which may keep what it is given

    def sync(self) -> None:
        """What rank 0 has on its GPU comes to this rank's, which a plain pickle would not do."""
        received = objects.broadcast_object(
            self.value.state_dict(),
            0,
            "broadcast_object",
            lambda each: layouts.pack(each) if torch.is_tensor(each) and each.is_cuda else None,
            lambda packed: layouts.unpack(packed, torch.device("cuda")),
        )
        self.value.load_state_dict(received)


class ModelStateHandler(StateDictHandler):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__(model)

    def restore(self) -> None:
        super().restore()
        self.value.zero_grad(set_to_none=True)

    def sync(self) -> None:
        entries = self.value.state_dict()
        broadcast_parameters(entries, root_rank=0)
        self.value.load_state_dict(entries)  # some entries are copies


def _shards_of(value: Any) -> Any:
    return getattr(extensions.of(value).find(Substitution), "shards", None)


class OptimizerStateHandler(StateDictHandler):
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(optimizer)
        self._residuals = Residuals()
        self._residuals.save(self._reducer())

    def _reducer(self) -> Any:
        return self.value._wrapping.reducer if hasattr(self.value, "_wrapping") else None

    def save(self) -> None:
        super().save()
        self._residuals.save(self._reducer())

    def restore(self) -> None:
        super().restore()
        self._residuals.restore(self._reducer())
        for parameter in parameters_of(self.value):
            parameter.grad = None

    def wire_state(self, with_exchanges: bool) -> Part | None:
        return self._residuals.wire_state(self._reducer(), with_exchanges)

    def load_wire_state(
        self, part: Part | None, shares: Sequence[Part | None], growth: float, is_same_job: bool
    ) -> None:
        if part and (reducer := self._reducer()):
            with reducer.exclusive():
                self.value._wrapping.connect()
                self._residuals.load(reducer, part, list(filter(None, shares)), growth, is_same_job)
                self.value._wrapping.connect()

    def pool_weights(self) -> None:
        self._residuals.pool_weights(self._reducer())

    def sync(self) -> None:
        if (shards := _shards_of(self.value)) and shards.is_of_an_earlier_job:
            groups = [dict(each) for each in self.value.param_groups]
            super().restore()  # what was saved is whole
            for group, newer in zip(self.value.param_groups, groups):
                group.update(newer)  # a reset callback may have changed the learning rate
        broadcast_optimizer_state(self.value, root_rank=0)
        self._residuals.sync(self._reducer())


class SamplerStateHandler(StateDictHandler):
    def __init__(self, sampler: ElasticSampler) -> None:
        super().__init__(sampler)

    def sync(self) -> None:
        state, is_resuming = broadcast_object((self.value.state_dict(), self.value.is_resuming))
        self.value.load_state_dict(state)
        self.value.is_resuming = is_resuming


Registry = Sequence[tuple[type, Any]]

_registry: Registry = [
    (torch.nn.Module, ModelStateHandler),
    (torch.optim.Optimizer, OptimizerStateHandler),
    (ElasticSampler, SamplerStateHandler),
]


def get_handler_registry() -> Registry:
    """Pairs of a type and the handler's class. The first that fits a value counts."""
    return _registry


def set_handler_registry(registry: Registry) -> None:
    global _registry
    _registry = registry


def _handler_for(value: Any) -> StateHandler | None:
    make = next((handler for kind, handler in _registry if isinstance(value, kind)), None)
    if make is None and all(
        hasattr(type(value), each) for each in ("state_dict", "load_state_dict")
    ):
        make = StateDictHandler
    return make and make(value)


class TorchState(ObjectState):
    """Each keyword becomes an attribute.

    Models, optimizers, samplers and whatever else has a `state_dict()` are restored in place. Other
    values are replaced by copies, and must be picklable.
    """

    def __init__(self, model: Any = None, optimizer: Any = None, **kwargs: Any) -> None:
        values = {"model": model, "optimizer": optimizer, **kwargs}
        self._handlers = {name: h for name, value in values.items() if (h := _handler_for(value))}
        vars(self).update((name, handler.value) for name, handler in self._handlers.items())
        super().__init__(**{name: values[name] for name in values if name not in self._handlers})

    def save(self) -> None:
        # Gathering a sharded optimizer may fail, and nothing must have been saved by then.
        for handler in sorted(self._handlers.values(), key=lambda each: not _shards_of(each.value)):
            handler.save()
        super().save()

    def restore(self) -> None:
        for handler in self._handlers.values():
            handler.restore()
        super().restore()

    def sync(self) -> None:
        for handler in self._handlers.values():
            if isinstance(handler, OptimizerStateHandler):
                handler.pool_weights()
        for handler in self._handlers.values():
            handler.sync()
        super().sync()

    def on_reset(self) -> None:
        for handler in self._handlers.values():
            if isinstance(handler.value, ElasticSampler):
                handler.value.is_resuming = True
        super().on_reset()

    def __setattr__(self, name: str, value: Any) -> None:
        if handler := vars(self).get("_handlers", {}).get(name):
            handler.set_value(value)
        super().__setattr__(name, value)
