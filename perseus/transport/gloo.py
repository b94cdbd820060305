"""Bytes between hosts over torch's own Gloo. No default process group is created."""

from __future__ import annotations

import contextlib
import functools
import itertools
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
# The core keeps the deadline. Gloo's own clock runs on while the job is suspended.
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


def _wait_for(stripes: Sequence[dist.Work]) -> None:
    for each in stripes:
        each.wait(_GLOO_TIMEOUT)


def _fail(cause: str) -> None:
    raise RuntimeError(cause)


class GlooTransport:
    def __init__(self, get_group: Callable[[], Any], tags: range, capacity: int) -> None:
        """Gloo takes the interface by the tag, in turn."""
        self._get_group, self._tags = get_group, tags
        self.buffer = _new_buffer(capacity)
        self._bytes = torch.from_numpy(self.buffer)
        # When a link closes, Gloo wakes no wait for a transfer that is half done.
        self.waiter = Waiter()
        self.wait = self.waiter.wait

    def start(self, transfers: Transfers) -> None:
        group = self._get_group()
        for peer, is_send, offset, length in transfers:
            start, stripes = group.send if is_send else group.recv, self._stripes(offset, length)
            try:
                started = [start([each], peer, tag) for tag, each in zip(self._tags, stripes)]
            except RuntimeError as error:
                self.waiter.add(functools.partial(_fail, str(error)))
            else:
                self.waiter.add(functools.partial(_wait_for, started))

    def _stripes(self, offset: int, length: int) -> Sequence[torch.Tensor]:
        """One for each interface, so that all are equally busy, however few lanes are."""
        whole, links = self._bytes[offset : offset + length], len(self._tags)
        is_short = links == 1 or length < _SHORTEST_STRIPE * links
        return [whole] if is_short else whole.tensor_split(links)


class GlooNetwork:
    """Each lane has a group, and so connections of its own. Process sets share those."""

    def __init__(self, rank: int, size: int, route: Route, lanes: int) -> None:
        if not dist.is_available():
            raise StartError("this build of torch has no Gloo; unset PERSEUS_TRANSPORT")
        self._rank, self._size, self._links = rank, size, len(route.interfaces)
        # They hold the devices, and so their threads and ports.
        self._unconnected = [_options_for(route) for _ in range(lanes)]
        self._groups: list[Any] = []
        self._stores: list[dist.Store] = []  # Gloo holds only their C++ halves
        self._waiters: list[weakref.ref[Waiter]] = []

    def connect_lane(self, store: dist.Store) -> None:
        """All ranks call this together, once for each lane."""
        gloo: Any = dist.ProcessGroupGloo
        self._stores.append(store)
        self._groups.append(gloo(store, self._rank, self._size, self._unconnected[-1]))
        self._unconnected.pop()

    def open(self, tag: int, capacity: int) -> GlooTransport:
        groups, tags = self._groups, range(tag * self._links, (tag + 1) * self._links)
        transport = GlooTransport(lambda: groups[tag % len(groups)], tags, capacity)
        self._waiters = list(map(weakref.ref, [*self._live_waiters(), transport.waiter]))
        return transport

    def _live_waiters(self) -> list[Waiter]:
        return [waiter for each in self._waiters if (waiter := each())]

    def abort(self) -> None:
        # Gloo has no cancel, but one receive that times out closes all links of its device.
        scratch = torch.empty(1, dtype=torch.uint8, device="cpu")
        peers = [peer for peer in range(self._size) if peer != self._rank]
        for group, peer, link in itertools.product(self._groups, peers, range(self._links)):
            with contextlib.suppress(RuntimeError):
                group.recv([scratch], peer, _UNUSED_TAG - link).wait(timedelta(milliseconds=1))
        for waiter in self._live_waiters():
            waiter.give_up()

    def close(self) -> None:
        for waiter in self._live_waiters():
            waiter.close()
        self._groups.clear()
        self._unconnected.clear()


def _options_for(route: Route) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [
        gloo.create_device(interface=name) if name else gloo.create_device(hostname=route.address)
        for name in route.interfaces
    ]
    options._threads = 0  # sends and receives use none, and one that cannot start breaks links
    options._timeout = CONNECT_TIMEOUT
    return options
