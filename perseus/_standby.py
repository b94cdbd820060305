"""Keeps Perseus out of torch while only the `horovod` alias has imported it.

To import a module that is loaded runs none of its code. But Python does ask the module's spec
whether it is still `_initializing`, so on standby our modules have specs that listen for that.
A wrapper around `builtins.__import__` would show in every traceback and warning of the program.
"""

from __future__ import annotations

import dis
import functools
import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import CodeType, FrameType
from typing import Any

import perseus
from perseus import _after_import

# Imports by these are not the program's. torch.compile imports the modules that it comes across.
_NOT_THE_PROGRAM = ("perseus", "horovod", "torch")


def is_on() -> bool:
    return _FINDER in sys.meta_path


def begin() -> None:
    """Until the program itself imports any part of Perseus."""
    _after_import.cancel("torch")
    sys.meta_path.insert(0, _FINDER)
    _turn_specs_into(_ListeningSpec)


def _end() -> None:
    if not is_on():
        return
    sys.meta_path[:] = [each for each in sys.meta_path if each is not _FINDER]
    _turn_specs_into(ModuleSpec)
    _after_import.call("torch", perseus._extend_torch)


def _turn_specs_into(kind: type[ModuleSpec]) -> None:
    for name, module in sys.modules.copy().items():
        if _package_of(name) == "perseus" and getattr(module, "__spec__", None):
            module.__spec__.__class__ = kind


def _package_of(name: object) -> str:
    return str(name).partition(".")[0]


@functools.lru_cache(maxsize=256)
def _imported_at(code: CodeType, offset: int) -> str | None:
    """The module's name, if an import statement is at this place."""
    for each in dis.get_instructions(code):
        if each.offset >= offset and each.opname != "EXTENDED_ARG":
            return each.argval if each.opname == "IMPORT_NAME" else None
    return None


def _is_asked_for(frame: FrameType | None) -> bool:
    """By a statement or `import_module`. pickle also imports, whatever module a class is from."""
    name = None
    while frame and "importlib" in _package_of(frame.f_globals.get("__name__")):
        if frame.f_code is importlib.import_module.__code__:
            name = frame.f_locals["name"]
        frame = frame.f_back
    if not frame or _package_of(frame.f_globals.get("__name__")) in _NOT_THE_PROGRAM:
        return False
    return _package_of(name or _imported_at(frame.f_code, frame.f_lasti)) == "perseus"


class _ListeningSpec(ModuleSpec):
    @property
    def _initializing(self) -> bool:
        if _is_asked_for(sys._getframe().f_back):
            try:
                _end()
            except Exception:  # which Python would drop without a word
                sys.excepthook(*sys.exc_info())
        return bool(vars(self).get("_initializing"))

    @_initializing.setter
    def _initializing(self, value: bool) -> None:
        vars(self)["_initializing"] = value


class _Finder:
    """For the modules that are not loaded yet."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith("perseus.") else None
        if spec:
            spec.__class__ = _ListeningSpec
            if _is_asked_for(sys._getframe().f_back):
                spec.loader = _after_import.Loader(spec.loader, _end)  # type: ignore[assignment]
        return spec


_FINDER = _Finder()
