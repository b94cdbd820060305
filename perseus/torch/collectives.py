"""Collectives on tensors. Each returns a Handle; with `wait`, one that has already finished."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

from perseus import _core
from perseus._core import Kind
from perseus.job import current
from perseus.torch import cuda, tensors
from perseus.torch.formula import Formula

# What a call raises for arguments that it cannot take.
BAD_ARGUMENT = (TypeError, ValueError, NotImplementedError)


class Handle:
    """An operation in flight. Dropping the handle does not stop it."""

    __slots__ = ("_core", "_finish", "_result")

    def __init__(
        self, core: _core.Handle, result: Any, finish: Callable[[], torch.Tensor] | None = None
    ) -> None:
        self._core = core
        self._result = result
        self._finish = finish

    def is_finished(self) -> bool:
        """True also if the operation failed; `result` then raises."""
        finished = self._core.is_finished()
        if finished and self._finish and self._core.is_done():
            self.result()
        return finished

    def result(self) -> torch.Tensor:
        self._core.wait()
        if self._finish:
            self._result, self._finish = self._finish(), None
        return self._result  # type: ignore[no-any-return]


def refuse(kind: Kind, name: Any, error: Exception) -> None:
    """Tells the ranks that wait for this operation why it will not come, so that they raise too."""
    reason = f"raised {type(error).__name__}: {error}"
    current.job().engine.refuse(kind, name if isinstance(name, str) else "", reason)


@contextlib.contextmanager
def refusing(kind: Kind, name: Any) -> Iterator[None]:
    """Calls `refuse` for whatever the body raises. Too slow for the path of a small tensor."""
    try:
        yield
    except Exception as error:
        refuse(kind, name, error)
        raise


def _core_name(name: str | None) -> str:
    if name is not None and not isinstance(name, str):
        raise TypeError(f"a name must be a string, not {type(name).__name__}")
    return name or ""


def _copy_back(staged: torch.Tensor, tensor: torch.Tensor, in_place: bool) -> Callable[[], Any]:
    def finish() -> torch.Tensor:
        target = tensor if in_place else torch.empty_like(tensor)
        # Through .data, to leave the version counter alone as the core's own writes do.
        target.data.copy_(staged)
        cuda.note_use(staged)
        return target

    return finish


def _require_writable(tensor: torch.Tensor) -> None:
    if tensor.numel() and any(
        n > 1 and step == 0 for n, step in zip(tensor.shape, tensor.stride())
    ):
        raise ValueError("an expanded tensor cannot be changed in place: its elements share memory")


def allreduce(
    tensor: torch.Tensor,
    name: str | None,
    formula: Formula,
    in_place: bool = False,
    wait: bool = False,
) -> Handle:
    engine = current.job().engine
    try:
        core_name = _core_name(name)
        tensors.require_dense(tensor)
        reduction = formula.for_type(tensor.dtype)
        # An alias holds on to the memory even if the caller gives the tensor other data.
        source = tensor.detach()
        if reduction.dtype is source.dtype and tensors.is_plain(source):
            target = source if in_place else torch.empty_like(source)
            result, finish = tensor if in_place else target, None
        else:
            if in_place:
                _require_writable(source)
            source = target = tensors.plain_copy(source, reduction.dtype)
            result, finish = None, _copy_back(target, tensor, in_place)
        address = tensors.address_of(source)
    except BAD_ARGUMENT as error:
        refuse(Kind.ALLREDUCE, name, error)
        raise
    core = engine.allreduce(
        reduction.core,
        core_name,
        source.shape,
        address,
        target.data_ptr(),
        source.numel() * reduction.parts,
        tensors.place_of(source),
        (source, target),
        wait,
    )
    return Handle(core, result, finish)


def require_rank(root: Any) -> int:
    size = current.job().placement.size
    if not 0 <= operator.index(root) < size:
        raise ValueError(f"root_rank is {root}; it must be a rank from 0 to {size - 1}")
    return operator.index(root)


def broadcast(
    tensor: torch.Tensor, root: int, name: str | None, in_place: bool = False, wait: bool = False
) -> Handle:
    job = current.job()
    try:
        core_name = _core_name(name)
        root = require_rank(root)
        tensors.require_dense(tensor)
        data = tensor.detach()
        plain = tensors.is_plain(data)
        if in_place and not plain:
            _require_writable(data)
        if not (in_place and plain):
            is_root = job.placement.rank == root
            data = tensors.plain_copy(data) if is_root else data.new_empty(data.shape)
        address = tensors.address_of(data)
    except BAD_ARGUMENT as error:
        refuse(Kind.BROADCAST, name, error)
        raise
    type_name, place = tensors.type_name(data.dtype), tensors.place_of(data)
    core = job.engine.broadcast(
        core_name, type_name, data.shape, address, data.nbytes, root, place, data, wait
    )
    if plain:
        return Handle(core, tensor if in_place else data)
    return Handle(core, None, _copy_back(data, tensor, in_place))


class Gathered:
    """The output of an allgather, which the core has allocated once it knows the ranks' rows."""

    def __init__(self, source: torch.Tensor, row_shape: tuple[int, ...]) -> None:
        self.source = source
        self._row_shape = row_shape
        # The core's thread does not share the caller's mode, or its stream.
        self._inference = torch.is_inference_mode_enabled()
        device = cuda.device_of(source)
        self._stream = (
            contextlib.nullcontext() if device is None else cuda.current_stream_for_later(device)
        )

    def allocate(self, rows: list[int]) -> int:
        self.rows = rows
        with torch.inference_mode(self._inference), self._stream:
            self.output = self.source.new_empty((sum(rows), *self._row_shape))
        return self.output.data_ptr()


def allgather(
    tensor: torch.Tensor, name: str | None, stack: bool = False, wait: bool = False
) -> tuple[Handle, Gathered]:
    """Stacks tensors of one shape, or concatenates them along a first dimension that may differ."""
    engine = current.job().engine
    try:
        core_name = _core_name(name)
        tensors.require_dense(tensor)
        source = tensor.detach()
        if not tensors.is_plain(source):
            source = tensors.plain_copy(source)
        address = tensors.address_of(source)
    except BAD_ARGUMENT as error:
        refuse(Kind.ALLGATHER, name, error)
        raise
    shape = tuple(source.shape) if stack else tuple(source.shape) or (1,)
    row_shape = shape if stack else shape[1:]
    gathered = Gathered(source, row_shape)
    core = engine.allgather(
        core_name,
        tensors.type_name(source.dtype),
        shape,
        address,
        math.prod(row_shape) * source.element_size(),
        not stack,
        tensors.place_of(source),
        gathered,
        wait,
    )
    return Handle(core, None, lambda: gathered.output), gathered
