"""Has an optimizer update stand-ins for its parameters: their shards, FP32 masters, or both.

Its `param_groups` and `state` name the stand-ins only during the update. To schedulers, GradScaler
and the reduction of gradients it is an optimizer of the model's own parameters. Its methods are
replaced in the instance, so it keeps its class and its identity.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from perseus.torch.compat import dynamo, grad_access
from perseus.torch.optim import extensions
from perseus.torch.optim.extensions import OptimizerExtension, Order, parameters_of
from perseus.torch.optim.masters import Masters
from perseus.torch.optim.shards import Shards, is_by_element

# Beside "state" and "param_groups", where a plain optimizer ignores it.
_O2_KEY = "mixed_precision"
_SCALER_ATTRIBUTES = ("grad_scale", "found_inf")


class Substitution(OptimizerExtension):
    order = Order.SUBSTITUTION

    @classmethod
    def of(cls, optimizer: Any) -> Substitution:
        return extensions.of(optimizer).find(cls) or cls(extensions.plain_of(optimizer))

    def __init__(self, plain: Any) -> None:
        self.shards: Shards | None = None
        self.plain = plain
        self._stand_ins: dict[torch.Tensor, torch.Tensor] = {}  # by parameter
        self._undo = contextlib.ExitStack()
        self._depth = 0  # a subclass's step may call its parent's, with the hooks again
        for name in ("step", "state_dict", "load_state_dict"):
            self._replace(name, getattr(self, f"_{name}"))
        plain.__reduce_ex__ = _refuse_pickling
        extensions.add(plain, self)

    @property
    def masters(self) -> Masters | None:
        return extensions.of(self.plain).find(Masters)

    def master_of(self, parameter: torch.Tensor) -> torch.Tensor | None:
        masters, is_cut = self.masters, self.shards and self.shards.is_cut
        if is_cut or not masters or parameter not in masters.weights:
            return None
        return masters.stand_in(parameter, parameter.detach())

    def _replace(self, name: str, ours: Callable[..., Any]) -> None:
        original = getattr(self.plain, name)

        @functools.wraps(original)  # with the marks of a scheduler that has replaced it too
        def method(_: Any, *args: Any, **kwargs: Any) -> Any:
            return ours(original, *args, **kwargs)

        del method.__wrapped__  # GradScaler would read the signature of a bound method from it
        setattr(self.plain, name, types.MethodType(method, self.plain))

    def _step(self, original: Any, closure: Any = None, *args: Any, **kwargs: Any) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self._update(original, args, kwargs)
        return loss

    @dynamo.untraced  # its stand-ins are new tensors in each step
    def _update(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        extensions.of(self.plain).make_innermost(self.plain)  # no other hook is to see stand-ins
        try:
            original(*args, **kwargs)
        finally:
            self._depth = 0
            self._undo.close()

    def before_update(self, optimizer: Any, has_closure: bool) -> None:
        self._depth += 1
        if self._depth > 1:
            return
        plain, masters, shards = self.plain, self.masters, self.shards
        if shards:
            shards.cut(plain, masters.weights if masters else {})
        used = [each for each in parameters_of(plain) if each.grad is not None]
        if masters and extensions.is_skipped(plain):
            used = []
        unscale = masters.end_step(getattr(plain, "grad_scale", None)) if masters else None
        stand_ins = {}
        for parameter in used:
            assert parameter.grad is not None
            own, grad = shards.of(parameter) if shards else (parameter.detach(), parameter.grad)
            stand_in = masters.stand_in(parameter, own) if masters else own
            grad_access.put(stand_in, unscale(grad, stand_in) if unscale else grad)
            stand_ins[parameter] = stand_in
        self._undo.enter_context(self._standing_in(stand_ins))
        for name in _SCALER_ATTRIBUTES if masters else ():
            if name in vars(plain):
                self._undo.callback(setattr, plain, name, vars(plain).pop(name))
        if masters and masters.unread_overflow is not None:
            plain.found_inf = masters.unread_overflow
            self._undo.callback(delattr, plain, "found_inf")
        self._stand_ins = stand_ins

    def after_update(self) -> None:
        self._depth -= 1
        if self._depth:
            return
        self._undo.close()
        stand_ins, self._stand_ins = self._stand_ins, {}
        for parameter, stand_in in stand_ins.items():
            stand_in.grad = None
            if stand_in.dtype is not parameter.dtype:
                own = self.shards.own(parameter) if self.shards else parameter.detach()
                own.copy_(stand_in)
        if self.shards:
            self.shards.gather(list(stand_ins))

    @contextlib.contextmanager
    def _standing_in(self, stand_ins: dict[torch.Tensor, torch.Tensor]) -> Iterator[None]:
        """Parameters that have no stand-in are left out meanwhile."""
        plain, state = self.plain, self.plain.state
        lists = [group["params"] for group in plain.param_groups]
        for group in plain.param_groups:
            group["params"] = [stand_ins[each] for each in group["params"] if each in stand_ins]
        # An optimizer may keep state of its own beside that of its parameters.
        general = {key: state.pop(key) for key in list(state) if not torch.is_tensor(key)}
        plain.state = collections.defaultdict(dict, general)
        plain.state.update((stand_ins[each], state[each]) for each in stand_ins if each in state)
        try:
            yield
        finally:
            for group, parameters in zip(plain.param_groups, lists):
                group["params"] = parameters
            for parameter, stand_in in stand_ins.items():
                if stand_in in plain.state:
                    state[parameter] = plain.state[stand_in]
                else:
                    state.pop(parameter, None)
            state.update(item for item in plain.state.items() if not torch.is_tensor(item[0]))
            plain.state = state

    def _numbered(self, packed: dict[str, Any]) -> dict[int, torch.Tensor]:
        numbers = (number for group in packed["param_groups"] for number in group["params"])
        return dict(zip(numbers, parameters_of(self.plain)))

    def _state_dict(self, original: Any) -> Any:
        packed = original()
        parameters, shards = self._numbered(packed), self.shards
        if self.masters:
            weights = self.masters.weights
            own = {number: weights[each] for number, each in parameters.items() if each in weights}
            packed[_O2_KEY] = {"weights": own, "scales": self.masters.scales.state_dict()}
        if shards and shards.is_cut:
            shards.make_whole(
                packed["state"], packed.get(_O2_KEY, {}).get("weights", {}), parameters
            )
        return packed

    def _load_state_dict(self, original: Any, packed: dict[str, Any]) -> None:
        """Torch casts state to its parameter's type, which must not be one of 16 bits."""
        self._require_shapes(packed)
        like = {
            each: self.masters.like(each) if self.masters else each
            for each in parameters_of(self.plain)
        }
        with self._standing_in(like):
            original({key: value for key, value in packed.items() if key != _O2_KEY})
        if self.shards:
            self.shards.note_whole()
        if self.masters:
            saved, parameters = packed.get(_O2_KEY, {}), self._numbered(packed)
            weights = {
                parameters[number]: each for number, each in saved.get("weights", {}).items()
            }
            self.masters.load(weights, saved.get("scales"))

    def _require_shapes(self, packed: dict[str, Any]) -> None:
        """A shard of a tensor of another shape might still have the right length."""
        masters = packed.get(_O2_KEY, {}).get("weights", {})
        for number, parameter in self._numbered(packed).items():
            state = packed["state"].get(number, {}) if self.shards else {}
            for key, value in {**state, "master weight": masters.get(number)}.items():
                if is_by_element(key, value) and value.shape != parameter.shape:
                    raise ValueError(
                        f"the loaded {key} of parameter {number} has shape {list(value.shape)}, "
                        f"but the parameter has {list(parameter.shape)}"
                    )

    def offer(self) -> tuple[Any, Any]:
        """For `broadcast_optimizer_state`: the state unless each rank has its own, and the rest."""
        is_cut, masters = self.shards and self.shards.is_cut, self.masters
        weights = list(masters.weights.items()) if masters and not is_cut else None
        state = None if is_cut else list(self.plain.state.items())
        return state, (weights, masters and masters.scales.state_dict())

    def take(self, has_state: bool, rest: Any) -> None:
        weights, scales = rest
        if self.shards and has_state:
            self.shards.note_whole()
        if self.masters:
            self.masters.load(dict(weights or ()) if has_state else None, scales)


def _refuse_pickling(protocol: int) -> NoReturn:
    raise TypeError("a sharded or mixed-precision optimizer cannot be copied: use its state_dict()")
