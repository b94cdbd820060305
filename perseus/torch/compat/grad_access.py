"""Tells when the program reaches for a parameter's `.grad`.

`Tensor.grad` is a property of ours only while some watch is on, which is from a backward pass to
the step. Perseus itself goes by `get` and `put`, which no watch sees.
"""

from __future__ import annotations

import contextlib
import ctypes
import enum
import operator
import sys
import threading
from collections.abc import Callable, Container
from typing import Any, Optional

import torch

_NATIVE: Any = torch.Tensor.grad

get: Callable[[torch.Tensor], torch.Tensor | None] = operator.attrgetter("_grad")


def put(parameter: Any, grad: torch.Tensor | None) -> None:
    """Also of another type than the parameter's, which torch takes only through `.data`."""
    usual = getattr(parameter, "grad_dtype", parameter.dtype)
    if grad is None or usual in (None, grad.dtype):
        parameter._grad = grad
    else:
        parameter._grad = grad.to(usual)
        parameter._grad.data = grad


class Access(enum.Enum):
    DROP = enum.auto()  # by a `zero_grad`, or to set it to None
    CLIP = enum.auto()  # by one of torch's functions for that
    OTHER = enum.auto()


# It runs before the access, and may return the tensor to show in place of the gradient.
Watcher = Callable[[torch.Tensor, Access], Optional[torch.Tensor]]

_DROP, _CLIP, _OTHER = Access


class _Thread(threading.local):
    depth = 0  # of `Unseen`


_watches: dict[Watcher, Container[int]] = {}
_lock = threading.RLock()
_thread = _Thread()


def watch(watcher: Watcher, parameter_ids: Container[int]) -> None:
    with _lock:
        _watches[watcher] = parameter_ids
        _update()


def unwatch(watcher: Watcher) -> None:
    with _lock:
        _watches.pop(watcher, None)
        _update()


def _update() -> None:
    """A finalizer may end a watch between any two lines, so this goes by what it finds."""
    while bool(_watches) != ("grad" in vars(torch.Tensor)):
        if _watches:
            torch.Tensor.grad = _WATCHED  # type: ignore[assignment]
        else:
            with contextlib.suppress(AttributeError):
                del torch.Tensor.grad


def is_unseen() -> bool:
    return bool(_thread.depth)


class Unseen:
    """No watch sees this thread, which holds the lock meanwhile.

    Under a torch function mode, such as a default device, even `get` is routed through `.grad`.
    """

    def __init__(self, lock: threading.RLock) -> None:
        self._lock = lock

    def __enter__(self) -> None:
        self._lock.acquire()
        _thread.depth += 1

    def __exit__(self, *_: object) -> None:
        _thread.depth -= 1
        self._lock.release()


def _tell(tensor: torch.Tensor, drops: bool) -> torch.Tensor | None:
    shown = None
    for watcher, parameter_ids in _watches.copy().items():
        if id(tensor) in parameter_ids and not _thread.depth:
            caller = sys._getframe(2)
            if drops or caller.f_code.co_name == "zero_grad":
                shown = watcher(tensor, _DROP)
            else:
                clips = caller.f_globals.get("__name__") == "torch.nn.utils.clip_grad"
                shown = watcher(tensor, _CLIP if clips else _OTHER)
    return shown


def _read(tensor: torch.Tensor) -> Any:
    shown = _tell(tensor, False)
    return _NATIVE.__get__(tensor) if shown is None else shown


def _write(tensor: torch.Tensor, grad: torch.Tensor | None = None) -> None:
    _tell(tensor, grad is None)
    _NATIVE.__set__(tensor, grad)


_WATCHED = property(_read, _write, _write)


def _count_holders(parameter: Any) -> tuple[int, int]:
    grad = parameter._grad
    if grad.is_sparse:
        return sys.getrefcount(grad), 0
    storage = grad.untyped_storage()
    if hasattr(torch._C, "_storage_Use_Count"):
        return sys.getrefcount(grad), torch._C._storage_Use_Count(storage._cdata)
    # In the releases that lack it, the count follows the pointer to the virtual table.
    return sys.getrefcount(grad), ctypes.c_uint32.from_address(storage._cdata + 8).value


def _count_usual_holders() -> tuple[int, int]:
    probe = torch.zeros(1, device="cpu")
    probe.grad = torch.zeros_like(probe)
    return _count_holders(probe)


_USUAL_REFERENCES, _USUAL_USERS = _count_usual_holders()


def is_held(parameter: torch.Tensor, known_references: int) -> bool:
    """Whether the program can reach the gradient without `.grad`: by a reference, or a view."""
    references, users = _count_holders(parameter)
    return references - known_references > _USUAL_REFERENCES or users > _USUAL_USERS
