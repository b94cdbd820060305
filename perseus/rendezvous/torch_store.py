"""Rendezvous through one of torch's stores, for torchrun and ranks that were started by hand."""

from __future__ import annotations

import functools
import json
import socket
import time
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from perseus.errors import StartError
from perseus.rendezvous.base import START_TIMEOUT_SECONDS, Rendezvous, place_among
from perseus.transport.base import Route, Transport
from perseus.transport.gloo import GlooTransport

_LONGEST_PAUSE = 0.05


class StoreRendezvous(Rendezvous):
    transport_name = "Gloo"

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        among: Sequence[int] | None,
    ) -> None:
        members = among or range(size)
        self.rank, self.size = place_among(members, rank, size), len(members)
        if list(members) != list(range(size)):
            store = dist.PrefixStore(f"among {list(members)}", store)
        # A store outlives a job: init() may follow shutdown(), and a script may run two programs.
        generation = store.add(f"starts/{rank}", 1)
        self._store = dist.PrefixStore(str(generation), store)

    def allgather(self, message: bytes) -> list[bytes]:
        store, prefix = self._store, f"round/{self.rounds}"
        try:
            store.set(f"{prefix}/{self.rank}", message.decode())
            store.add(f"{prefix}/by/{self.rank}", 1)
            store.add(f"{prefix}/written", 1)
            if self.rank == 0:
                self._await_count(prefix, "written", self.size)
                texts = [store.get(f"{prefix}/{rank}").decode() for rank in range(self.size)]
                store.set(f"{prefix}/all", json.dumps(texts))
                store.add(f"{prefix}/combined", 1)
                # Rank 0 may host the store, and may be about to raise and exit.
                self._await_count(prefix, "read", self.size - 1)
            else:
                self._await_count(prefix, "combined", 1)
                texts = json.loads(store.get(f"{prefix}/all"))
                store.add(f"{prefix}/read", 1)
        except StartError:
            raise
        except RuntimeError as error:
            raise StartError(f"rank {self.rank} lost the launcher's store: {error}") from error
        return [text.encode() for text in texts]

    def _await_count(self, prefix: str, counter: str, count: int) -> None:
        """Polls, since the store's own wait does not hear Ctrl-C."""
        deadline = time.monotonic() + self.patience
        pause = 0.001
        while self._store.add(f"{prefix}/{counter}", 0) < count:
            if time.monotonic() > deadline:
                came = [self._store.add(f"{prefix}/by/{rank}", 0) for rank in range(self.size)]
                raise self.gave_up_on([rank for rank in range(self.size) if not came[rank]])
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def job_store(self) -> dist.Store:
        """A part of the store that no other job has used, or will."""
        return self._store

    def open_transports(self, routes: list[Route], capacity: int) -> list[Transport]:
        return [
            GlooTransport(
                dist.PrefixStore(f"lane/{lane}", self._store), self.rank, self.size, route, capacity
            )
            for lane, route in enumerate(routes)
        ]


def through_directory(
    directory: Path, rank: int, size: int, among: Sequence[int] | None
) -> Rendezvous:
    _require_distributed()
    return StoreRendezvous(dist.FileStore(str(directory / "store"), -1), rank, size, among)


def through_master(
    environment: Mapping[str, str],
    address: str,
    port: int,
    rank: int,
    size: int,
    among: Sequence[int] | None,
) -> Rendezvous:
    """Joins torchrun's store, or else has rank 0 host one where init_process_group would."""
    _require_distributed()
    launcher_hosts = environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    try:
        store = _tcp_store(address, port, rank == 0 and not launcher_hosts)
    except (RuntimeError, OSError) as error:
        raise StartError(
            f"rank {rank} cannot use the store at {address}:{port}: {error}"
        ) from error
    rendezvous = StoreRendezvous(own_part(store, environment), rank, size, among)
    rendezvous.master_address, rendezvous.store_port = address, port
    rendezvous.takes_port = True
    return rendezvous


def own_part(store: dist.Store, environment: Mapping[str, str]) -> dist.Store:
    """torchrun keeps its store when it restarts the ranks."""
    return dist.PrefixStore(f"perseus/{environment.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)


@functools.cache  # so that a second init() cannot race with the first one's store closing
def _tcp_store(address: str, port: int, hosts: bool) -> dist.Store:
    if not hosts:
        _await_listener(address, port)
    timeout = timedelta(seconds=START_TIMEOUT_SECONDS)
    return dist.TCPStore(
        address, port, is_master=hosts, timeout=timeout, wait_for_workers=False, multi_tenant=True
    )


def _await_listener(address: str, port: int) -> None:
    """The store's own attempts to connect do not hear Ctrl-C."""
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while True:
        try:
            return socket.create_connection((address, port), 5).close()
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(_LONGEST_PAUSE)


def _require_distributed() -> None:
    if not dist.is_available():
        raise StartError("this build of torch has no torch.distributed; start the job with mpirun")
