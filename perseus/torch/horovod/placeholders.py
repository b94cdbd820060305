"""The gradients of zero that Horovod's broadcast_optimizer_state leaves, and that scripts may read.

They go before training can notice them: with one, an unused parameter would decay, and a sparse
gradient would turn dense.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.hooks import unserializable_hook

from perseus.torch.compat import grad_access, names
from perseus.torch.optim.extensions import parameters_of

_MARK = "_perseus_placeholder"


class _Placeholders:
    """Those of one optimizer. Only its hooks on the parameters keep it alive."""

    def __init__(self, parameters: list[torch.Tensor]) -> None:
        self._parameters = parameters  # not weakly, which would keep torch from swapping them
        self._lock = threading.Lock()  # autograd has a thread for each device
        before_gradient = unserializable_hook(lambda _: self.drop())
        self._hooks = [parameter.register_hook(before_gradient) for parameter in parameters]

    def drop(self) -> None:
        with self._lock:
            for parameter in self._parameters:
                _by_parameter_id.pop(id(parameter), None)
                _drop_if_untouched(parameter)
            for hook in self._hooks:
                hook.remove()
            self._parameters, self._hooks = [], []


_by_parameter_id: weakref.WeakValueDictionary[int, _Placeholders] = weakref.WeakValueDictionary()


def _drop_if_untouched(parameter: torch.Tensor) -> None:
    # The version counter cannot tell: it misses writes through `.data`, and counts zero_grad()'s.
    grad = grad_access.get(parameter)
    if grad is not None and vars(grad).pop(_MARK, False) and not grad.any():
        grad_access.put(parameter, None)


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    drop(parameters_of(optimizer))


def _with_sparse_gradients(model: Any) -> set[int]:
    embeddings = (torch.nn.Embedding, torch.nn.EmbeddingBag)
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    return {id(each.weight) for each in modules if isinstance(each, embeddings) and each.sparse}


def leave(optimizer: Any, model: Any) -> None:
    """Gives one to each trainable, dense parameter that has no gradient."""
    step_hooks = names.step_pre_hooks(optimizer)
    if step_hooks is None or isinstance(optimizer, torch.optim.SparseAdam):
        return
    drop(parameters_of(optimizer))
    trainable = [each for each in parameters_of(optimizer) if each.requires_grad and each.is_leaf]
    sparse = _with_sparse_gradients(model)
    for parameter in trainable:
        if (
            parameter.grad is None
            and parameter.layout is torch.strided
            and id(parameter) not in sparse
        ):
            parameter.grad = torch.zeros_like(
                parameter, dtype=getattr(parameter, "grad_dtype", None)
            )
            setattr(parameter.grad, _MARK, True)
    _by_parameter_id.update(dict.fromkeys(map(id, trainable), _Placeholders(trainable)))
    # It stays, since a step hook cannot be removed while the step runs it.
    if _before_step not in step_hooks.values():
        optimizer.register_step_pre_hook(_before_step)


def drop(parameters: Iterable[torch.Tensor]) -> None:
    """Drops those that are still zero, for each optimizer that has one of these parameters."""
    if _by_parameter_id:
        for parameter in parameters:
            if placeholders := _by_parameter_id.get(id(parameter)):
                placeholders.drop()
