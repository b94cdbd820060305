"""Operations in flight, and those that a rank cannot take part in."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from perseus import _core
from perseus._core import Kind
from perseus.runtime import current
from perseus.runtime.communicators import Communicator
from perseus.torch import cuda

# What a call raises for arguments that it cannot take.
BAD_ARGUMENT = (TypeError, ValueError, NotImplementedError)


class Handle:
    """An operation in flight. Dropping the handle does not stop it."""

    __slots__ = ("_core", "_events", "_finish", "_result")

    def __init__(
        self, core: _core.Handle, result: Any, finish: Callable[[], Any] | None = None
    ) -> None:
        self._core = core
        self._result = result
        self._finish = finish
        self._events: Sequence[_core.Event] = ()

    def is_finished(self) -> bool:
        """True also if the operation failed; `result` then raises."""
        finished = self._core.is_finished()
        if finished and self._finish and self._core.is_done():
            self.result_in_stream()
        return finished

    def wait_passively(self) -> None:
        """For a helper's thread: the rank does not count as blocked."""
        self._core.order(cuda.current_stream, is_passive=True)

    def result(self) -> Any:
        self._core.wait()
        return self._collect() if self._finish else self._result

    def result_in_stream(self) -> Any:
        """The result, for the current stream. The host does not wait for a GPU."""
        self._core.order(cuda.current_stream)
        if self._finish:
            self._collect()
            self._events = self._core.record(cuda.current_stream)
        for event in self._events:
            event.order(cuda.current_stream)
        return self._result

    def then(self, follow: Callable[[Any], Any]) -> Handle:
        """In place of this one, a handle whose result is what `follow` makes of this one's."""
        return Handle(self._core, None, lambda: follow(self._collect()))

    def _collect(self) -> Any:
        if self._finish:
            self._result, self._finish = self._finish(), None
        return self._result


def refuse(kind: Kind, name: Any, error: Exception, comm: Communicator | None = None) -> None:
    """Tells the ranks that wait for this operation why it will not come, so that they raise too."""
    reason = f"raised {type(error).__name__}: {error}"
    (comm or current.world()).channel.refuse(kind, name if isinstance(name, str) else "", reason)


@contextlib.contextmanager
def refusing(kind: Kind, name: Any, comm: Communicator | None = None) -> Iterator[None]:
    """Calls `refuse` for whatever the body raises. Too slow for the path of a small tensor."""
    try:
        yield
    except Exception as error:
        refuse(kind, name, error, comm)
        raise


def core_name(name: str | None) -> str:
    if name is not None and not isinstance(name, str):
        raise TypeError(f"a name must be a string, not {type(name).__name__}")
    return name or ""


def group(
    kind: Kind,
    name: str | None,
    start_members: Callable[[Communicator], Sequence[Handle]],
    comm: Communicator,
    wait: bool = False,
) -> Handle:
    """Has ranks agree on several operations as one. The result is a tuple of their results."""
    collector = comm.collector()
    with refusing(kind, name, comm):
        checked_name = core_name(name)
        members = start_members(collector)
    core = comm.channel.group(kind, checked_name, collector.channel, wait)
    return Handle(core, None, lambda: tuple(member._collect() for member in members))
