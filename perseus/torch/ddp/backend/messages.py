"""Sends and receives. A message is a broadcast in a set of its two ranks, named by its tag and
number, so messages with different tags or directions never wait for each other.

A notice goes beside it, which is what a receive from any rank looks for.
"""

from __future__ import annotations

import collections
import functools
import threading
import weakref
from collections.abc import Callable

import torch

from perseus import _core
from perseus.errors import HorovodInternalError
from perseus.torch.ddp.backend import futures, operations, work
from perseus.torch.ddp.backend.membership import Membership
from perseus.torch.ops import tensors
from perseus.torch.ops.handles import Handle

_Line = tuple[int, int, int]  # sender, receiver and tag; ranks are the group's


class Messages:
    def __init__(self, group: Membership) -> None:
        self._group, self._comm = group, group.comm
        self._counts: collections.Counter[_Line] = collections.Counter()
        self._notices: dict[_Line, _core.Handle] = {}  # of each line's next message
        self._last_deferred: weakref.WeakValueDictionary[int, _Deferred] = (
            weakref.WeakValueDictionary()
        )
        self._lock = threading.Lock()

    def send(self, tensor: torch.Tensor, receiver: int, tag: int) -> Handle:
        self._require_other(receiver)
        with self._lock:
            return self._transfer(tensor, (self._comm.index, receiver, tag))

    def receive(self, tensor: torch.Tensor, sender: int, tag: int) -> work.Pending:
        """The result is the sender."""
        self._require_other(sender)

        def take() -> Handle:
            with self._lock:
                return self._transfer(tensor, (sender, self._comm.index, tag))

        earlier = self._last_deferred.get(tag)
        return self._defer(take, tag) if earlier and not earlier.is_matched.is_set() else take()

    def receive_from_any(self, tensor: torch.Tensor, tag: int) -> work.Pending:
        tensors.require_dense(tensor)
        if self._comm.size == 1:
            raise ValueError("there is no other rank in the group to receive from")
        return self._defer(functools.partial(self._take_first, tensor, tag), tag)

    def _defer(self, take: Callable[[], Handle | None], tag: int) -> _Deferred:
        """Receives with one tag are matched in the order of the calls."""
        earlier = self._last_deferred.get(tag)
        deferred = _Deferred(take, earlier.is_matched if earlier else None, self._group.seconds)
        self._last_deferred[tag] = deferred
        return deferred

    def _require_other(self, rank: int) -> None:
        operations.require_member(rank, self._comm)
        if rank == self._comm.index:
            raise ValueError(f"rank {rank} cannot send to itself or receive from itself")

    def _take_first(self, tensor: torch.Tensor, tag: int) -> Handle | None:
        self._group.require_alive()
        me = self._comm.index
        with self._lock:
            for line in ((sender, me, tag) for sender in range(self._comm.size) if sender != me):
                if self._notice(line).is_finished():
                    return self._transfer(tensor, line)
        return None

    def _channel(self, line: _Line) -> _core.Channel:
        return self._group.pair_with(line[0] + line[1] - self._comm.index).channel

    def _name(self, line: _Line) -> str:
        shown = self._group.owner.job.rendezvous.shown
        sender, receiver = (shown(self._comm.ranks[rank]) for rank in line[:2])
        return (
            f"message {self._counts[line] + 1} with tag {line[2]} from rank {sender} to rank "
            f"{receiver} in group {self._group.name}"
        )

    def _notice(self, line: _Line) -> _core.Handle:
        if line not in self._notices:
            self._notices[line] = self._channel(line).barrier(
                f"notice of {self._name(line)}", False
            )
        return self._notices[line]

    def _transfer(self, tensor: torch.Tensor, line: _Line) -> Handle:
        data, sender = operations.flat(tensor), line[0]
        self._notice(line)
        name, root, place = self._name(line), self._comm.ranks[sender], tensors.place_of(data)
        core = self._channel(line).broadcast(
            name, "bytes", (data.nbytes,), data.data_ptr(), data.nbytes, root, place, data, False
        )
        del self._notices[line]
        self._counts[line] += 1

        def finish() -> int:
            if sender != self._comm.index and data.data_ptr() != tensor.data_ptr():
                operations.store(data, [tensor])
            return sender

        return Handle(core, None, finish)


class _Deferred:
    """A receive that is matched later. That is on a thread, because the sender waits for it."""

    def __init__(
        self, take: Callable[[], Handle | None], turn: threading.Event | None, seconds: float
    ) -> None:
        self._take, self._turn, self._seconds = take, turn, seconds
        self._handle: Handle | None = None
        self._error: Exception | None = None
        self.is_matched = threading.Event()
        self.is_matched.set() if self._look() else futures.in_background(self._search)

    def _look(self) -> Handle | None:
        if self._turn is None or self._turn.is_set():
            self._handle = self._take()
        return self._handle

    def _search(self) -> None:
        try:
            if not work.poll(self._look, self._seconds):
                raise HorovodInternalError(
                    f"no rank has sent anything within the group's timeout, {self._seconds:g} s"
                )
        except Exception as error:
            self._error = error
        self.is_matched.set()

    def is_finished(self) -> bool:
        return self.is_matched.is_set() and (self._handle is None or self._handle.is_finished())

    def wait_passively(self) -> None:
        self.is_matched.wait()
        if self._handle:
            self._handle.wait_passively()

    def result_in_stream(self) -> int:
        self.is_matched.wait()
        if self._handle is None:
            assert self._error is not None
            raise self._error
        return int(self._handle.result_in_stream())
