"""Bytes between hosts over torch's own Gloo. No default process group is created."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import math
import mmap
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from perseus.errors import StartError
from perseus.transport.base import Route, Transfers
from perseus.transport.waiter import Waiter

CONNECT_TIMEOUT = timedelta(seconds=120)
# The control channel reports lost ranks. This only ends a wait on a link that broke on its own.
_TRANSFER_SECONDS = 1800.0
# A replayed bucket starts with no negotiation, and so may wait for a rank that is busy for hours.
_BRANCH_SECONDS = math.inf
# Gloo's own clock runs on while the job is suspended.
_GLOO_TIMEOUT = timedelta(days=20)
DEVICE_DESCRIPTORS = 4  # beside a socket for each peer: a listener, epoll and a pipe
_UNUSED_TAG = 2**31 - 1
_SHORTEST_STRIPE = 8 << 10


def _new_buffer(size: int) -> np.ndarray:
    """Not from the heap, which would keep it after the job, and grow with each elastic reset."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def _wait_for(transfers: Sequence[dist.Work]) -> None:
    for each in transfers:
        each.wait(_GLOO_TIMEOUT)


class GlooTransport:
    def __init__(self, rank: int, size: int, route: Route, capacity: int) -> None:
        if not dist.is_available():
            raise StartError("this build of torch has no Gloo; start the job with MPI")
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [
            gloo.create_device(interface=name)
            if name
            else gloo.create_device(hostname=route.address)
            for name in route.interfaces
        ]
        options._threads = 0  # sends and receives use none, and one that cannot start breaks links
        options._timeout = CONNECT_TIMEOUT
        # In a list that the branches share, so that close() takes it from all of them.
        self._groups: list[Any] = []
        # It holds the devices, and so their threads and ports.
        self._new_group: Any = lambda store: gloo(store, rank, size, options)
        self._peers = [peer for peer in range(size) if peer != rank]
        self._links = len(route.interfaces)
        self._waiters: list[weakref.ref[Waiter]] = []  # the branches' too
        self._use(0, capacity)

    def connect(self, store: dist.Store) -> None:
        """All ranks call this together."""
        self._store = store  # Gloo holds only its C++ half
        self._groups.append(self._new_group(store))
        self._new_group = None

    def _use(self, tag: int, capacity: int) -> None:
        self._first_tag = tag * self._links  # Gloo takes the device by the tag, in turn
        self.buffer = _new_buffer(capacity)
        self._bytes = torch.from_numpy(self.buffer)
        # When a link closes, Gloo wakes no wait for a transfer that is half done.
        self._waiter = Waiter(_BRANCH_SECONDS if tag else _TRANSFER_SECONDS)
        self._waiters[:] = map(weakref.ref, [*self._live_waiters(), self._waiter])

    def _live_waiters(self) -> list[Waiter]:
        return [waiter for each in list(self._waiters) if (waiter := each())]

    def branch(self, tag: int) -> GlooTransport:
        branch = copy.copy(self)
        branch._use(tag, len(self.buffer))
        return branch

    def start(self, sends: Transfers, receives: Transfers) -> Callable[[], None]:
        [group] = self._groups
        started = [
            start([stripe], peer, tag)
            for start, transfers in ((group.recv, receives), (group.send, sends))
            for peer, offset, length in transfers
            for tag, stripe in enumerate(self._stripes(offset, length), self._first_tag)
        ]
        return self._waiter.start(functools.partial(_wait_for, started))

    def _stripes(self, offset: int, length: int) -> Sequence[torch.Tensor]:
        """One for each link, so that all are equally busy, however few lanes are."""
        whole = self._bytes[offset : offset + length]
        if self._links == 1 or length < _SHORTEST_STRIPE * self._links:
            return [whole]
        return whole.tensor_split(self._links)

    def abort(self) -> None:
        # Gloo has no cancel, but one receive that times out closes all links of its device.
        scratch = torch.empty(1, dtype=torch.uint8, device="cpu")
        for group, peer, link in itertools.product(self._groups, self._peers, range(self._links)):
            with contextlib.suppress(RuntimeError):
                group.recv([scratch], peer, _UNUSED_TAG - link).wait(timedelta(milliseconds=1))
        for waiter in self._live_waiters():
            waiter.give_up()

    def close(self) -> None:
        for waiter in self._live_waiters():
            waiter.close()
        self._groups.clear()
        self._new_group = None
