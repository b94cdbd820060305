"""Calls a function when a module has been imported, without importing it. This has to be quick."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


def call(name: str, function: Callable[[], None]) -> None:
    if sys.modules.get(name):
        function()
    else:
        sys.meta_path.insert(0, _Watch(name, function))


def cancel(name: str) -> None:
    sys.meta_path[:] = [x for x in sys.meta_path if not (isinstance(x, _Watch) and x.name == name)]


class _Watch:
    """A finder that stays until the import has succeeded, since programs also just look."""

    def __init__(self, name: str, function: Callable[[], None]) -> None:
        self.name, self._function = name, function
        self._is_asking = False  # another library's finder may ask all the others too

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.name or self._is_asking:
            return None
        self._is_asking = True
        try:
            finders = [each for each in sys.meta_path if hasattr(each, "find_spec")]
            spec = next(
                filter(None, (each.find_spec(name, path, target) for each in finders)), None
            )
        finally:
            self._is_asking = False
        if spec and spec.loader:
            spec.loader = Loader(spec.loader, self._finish)  # type: ignore[assignment]
        return spec

    def _finish(self) -> None:
        sys.meta_path[:] = [each for each in sys.meta_path if each is not self]
        self._function()


class Loader:
    """Calls a function when the real one has run its module."""

    def __init__(self, real: Any, afterwards: Callable[[], None]) -> None:
        self._real, self._afterwards = real, afterwards

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__loader__ = module.__spec__.loader = self._real
        self._real.exec_module(module)
        self._afterwards()
