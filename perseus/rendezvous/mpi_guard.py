"""Keeps a program from taking MPI's world of one for a job that MPI did not start.

Libraries import mpi4py in passing, as h5py does, or ask its world's size to look for mpirun, as
Lightning does. That is harmless, and stays allowed.
"""

from __future__ import annotations

import sys
import sysconfig
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

from perseus import _after_import
from perseus.errors import StartError
from perseus.transport.mpi_library import loaded_world_size

_MODULE = "mpi4py.MPI"
_QUESTIONS = {"Get_size", "Get_rank", "size", "rank"}
_LIBRARY_FOLDERS = ("/site-packages/", "/dist-packages/", sysconfig.get_path("stdlib") + "/")

_is_watching = False


def refusal(size: int) -> StartError:
    return StartError(
        f"this program uses mpi4py, whose COMM_WORLD does not have the job's {size} ranks, since "
        "MPI did not start them. Start the job with `perseusrun --mpi` or mpirun"
    )


def watch(size: int) -> None:
    """Raises if the program may have used that world already, and has every later use raise."""
    global _is_watching
    if loaded_world_size() == size or size == 1 or _is_watching:
        return
    if loaded_world_size() is not None and _is_held_by_program(sys.modules[_MODULE]):
        raise refusal(size)
    _is_watching = True
    _after_import.call(_MODULE, lambda: _guard(sys.modules[_MODULE], size))


def _is_program(namespace: Mapping[str, Any]) -> bool:
    name, file = str(namespace.get("__name__")), namespace.get("__file__")
    if name == "__main__":
        return True
    is_installed = not isinstance(file, str) or any(each in file for each in _LIBRARY_FOLDERS)
    return not is_installed and name.partition(".")[0] != "perseus"


def _modules_namespaces() -> list[dict[str, Any]]:
    return [vars(module) for module in list(sys.modules.values()) if type(module) is type(sys)]


def _programs_values() -> Iterator[object]:
    for namespace in filter(_is_program, _modules_namespaces()):
        yield from list(namespace.values())
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if _is_program(frame.f_globals):
            yield from list(frame.f_locals.values())


def _is_held_by_program(mpi: Any) -> bool:
    package = sys.modules["mpi4py"]
    return any(
        each is mpi or each is package or issubclass(type(each), mpi.Comm)
        for each in _programs_values()
    )


def _guard(mpi: Any, size: int) -> None:
    class GuardedWorld(mpi.Intracomm):  # type: ignore[misc]
        def __getattribute__(self, name: str) -> Any:
            caller = sys._getframe(1).f_globals
            is_harmless = name.startswith("_") or (name in _QUESTIONS and not _is_program(caller))
            if not is_harmless and loaded_world_size() != size:
                raise refusal(size)
            return super().__getattribute__(name)

    # An installed program, or a library, may have taken it at its import.
    world, guarded = mpi.COMM_WORLD, GuardedWorld(mpi.COMM_WORLD)
    for namespace in _modules_namespaces():
        namespace.update(
            {name: guarded for name, each in namespace.copy().items() if each is world}
        )
