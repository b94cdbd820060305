"""What an elastic job goes back to, and hands to newcomers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch

from perseus import log
from perseus.errors import HostsUpdatedInterrupt
from perseus.runtime import current, elastic
from perseus.torch.horovod.elastic.copies import copy_of
from perseus.torch.horovod.functions import broadcast_object
from perseus.torch.ops import collectives
from perseus.torch.ops.options import MAXIMUM

# The greatest counts. The first two are those of Horovod's HostUpdateResult.
_NO_NEWS, _REMOVED, _CHANGED = range(3)


class Observer(Protocol):
    """Of a state's commits. Its votes travel with the news of hosts, and the greatest count."""

    def saving(self, is_commit: bool) -> contextlib.AbstractContextManager[None]: ...
    def votes(self) -> list[int]: ...
    def act(self, votes: Sequence[int]) -> None: ...


_observers: dict[int, Observer] = {}  # by the id of a state, which a program may want to pickle


def observer_of(state: State) -> Any:
    return _observers.get(id(state))


@contextlib.contextmanager
def observing(state: State, observer: Observer) -> Iterator[None]:
    _observers[id(state)] = observer
    try:
        yield
    finally:
        del _observers[id(state)]


class _HostMessages:
    """Why the next check will interrupt. In Horovod it is a queue, which programs poll."""

    def __init__(self) -> None:
        self._told = _NO_NEWS

    def tell(self, news: int) -> None:
        self._told = max(self._told, min(news, _CHANGED))

    def take(self) -> int:
        worker, told, self._told = elastic.worker(), self._told, _NO_NEWS
        if worker and "only_removes" in worker.news:
            return max(told, _REMOVED if worker.news["only_removes"] else _CHANGED)
        return told

    def empty(self) -> bool:
        """Horovod tells of a host when it is discovered, so programs do not poll for long."""
        worker = elastic.worker()
        return not (self._told or (worker and worker.await_news()))


class State:
    """A subclass defines `save`, `restore` and `sync`, and may define `reset`."""

    def __init__(
        self,
        bcast_object: Callable[[Any], Any] | None = None,
        get_rank: Callable[[], int] | None = None,
    ) -> None:
        self._bcast_object = bcast_object or broadcast_object
        self._rank = get_rank or _rank
        self._reset_callbacks: list[Callable[[], object]] = []
        self._host_messages = _HostMessages()

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """Survivors call them after each reset, with the new ranks in force and before `sync`."""
        self._reset_callbacks.extend(callbacks)

    def on_reset(self) -> None:
        self._host_messages.take()
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def on_hosts_updated(self, timestamp: float, update_res: int) -> None:
        """Has the next check interrupt all ranks. The launcher's own news needs no such call."""
        self._host_messages.tell(int(update_res))

    def commit(self) -> None:
        """All ranks call this together. Once it has returned on any, all have saved."""
        current.confirm()
        observer = _observers.get(id(self))
        with observer.saving(is_commit=True) if observer else contextlib.nullcontext():
            self.save()
        if worker := elastic.worker():
            worker.commits += 1
        if not observer and current.job().settings.checkpoint_dir and _rank() == 0:
            log.warn(
                "this commit does not go to PERSEUS_CHECKPOINT_DIR, since its state is not the "
                "first argument of a running hvd.elastic.run function",
                stacklevel=2,
            )
        self.check_host_updates()

    def check_host_updates(self) -> None:
        """All ranks call this together, and all raise HostsUpdatedInterrupt if workers change."""
        observer = _observers.get(id(self))
        own = [self._host_messages.take(), *(observer.votes() if observer else ())]
        heard = torch.tensor(own, device="cpu")
        collectives.allreduce(heard, "check_host_updates", MAXIMUM, in_place=True, wait=True)
        news, *votes = heard.tolist()
        if observer:
            observer.act(votes)
        if news != _NO_NEWS:
            raise HostsUpdatedInterrupt(skip_sync=news == _REMOVED)

    def save(self) -> None:
        """Keeps a copy in memory."""
        raise NotImplementedError(f"{type(self).__name__} does not define save()")

    def restore(self) -> None:
        """Goes back to that copy."""
        raise NotImplementedError(f"{type(self).__name__} does not define restore()")

    def sync(self) -> None:
        """Gives all ranks the state of rank 0."""
        raise NotImplementedError(f"{type(self).__name__} does not define sync()")

    def reset(self) -> None:
        """Called after a reset, before the callbacks."""


def _rank() -> int:
    return current.job().placement.rank


class ObjectState(State):
    """Each keyword becomes an attribute. Its value must be picklable."""

    def __init__(
        self,
        bcast_object: Callable[[Any], Any] | None = None,
        get_rank: Callable[[], int] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(bcast_object, get_rank)
        if taken := [name for name in kwargs if callable(getattr(State, name, None))]:
            raise ValueError(f"a state cannot hold {taken[0]!r}, which is one of its methods")
        self._saved_state = copy_of(kwargs)
        self._assign(kwargs)

    def _assign(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            setattr(self, name, value)

    def _values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._saved_state}

    def save(self) -> None:
        self._saved_state = copy_of(self._values(), self._saved_state)

    def restore(self) -> None:
        self._assign(copy_of(self._saved_state))

    def sync(self) -> None:
        if self._saved_state:
            self._assign(self._bcast_object(self._values()))
            ObjectState.save(self)
