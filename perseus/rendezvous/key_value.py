"""Rendezvous through the key-value store, which perseusrun keeps, or rank 0 under srun."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from perseus.errors import StartError
from perseus.rendezvous import blame
from perseus.rendezvous.base import Rendezvous, place_among
from perseus.rendezvous.kv_client import Client, Scope
from perseus.transport.base import Route, Transport
from perseus.transport.gloo import CONNECT_TIMEOUT, GlooTransport
from perseus.transport.placement import list_ranks

SECONDS_BEFORE_A_NOTICE = 30.0


class _GlooStore(getattr(dist, "Store", object)):  # type: ignore[misc]
    """As much of a store as Gloo uses to swap addresses."""

    def __init__(self, scope: Scope) -> None:
        super().__init__()
        self._scope = scope

    def set(self, key: str, value: bytes) -> None:
        self._scope.append(key, value)

    def wait(self, keys: Sequence[str], timeout: timedelta = CONNECT_TIMEOUT) -> None:
        entries = self._scope.entries
        self._scope.wait(lambda: all(key in entries for key in keys), timeout.total_seconds())

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._scope.entries[key]


class KeyValueRendezvous(Rendezvous):
    transport_name = "Gloo"
    takes_port = True

    def __init__(
        self, client: Client, rank: int, size: int, among: Sequence[int] | None, name: str = ""
    ) -> None:
        """`name` is for a job that no other will share it with."""
        self._members = list(among or range(size))
        self.rank, self.size = place_among(self._members, rank, size), len(self._members)
        self._client = client
        job = "all" if self._members == list(range(size)) else str(self._members)
        # The store outlives a job: init() may follow shutdown(), or a script run two programs.
        self._prefix = name or f"{job}/{Scope(client, f'{job}/starts/{rank}').append('', b'')}"
        self._stores: list[_GlooStore] = []  # Gloo holds only their C++ half

    def _scope(self, name: str) -> Scope:
        return Scope(self._client, f"{self._prefix}/{name}", self._members)

    def allgather(self, message: bytes) -> list[bytes]:
        scope = self._scope(f"round/{self.rounds}")
        try:
            scope.append(str(self.rank), message)
            missing = self._await_all(scope, SECONDS_BEFORE_A_NOTICE)
            if missing and self.rank == min(map(int, scope.entries)):
                print(f"perseus: init() is waiting for {list_ranks(missing)}", file=sys.stderr)
            if missing := self._await_all(scope, self.patience - SECONDS_BEFORE_A_NOTICE):
                raise self.gave_up_on(missing)
        except TimeoutError as error:
            raise StartError(str(error)) from None
        except StartError as error:
            blame.tell_launcher(self.rank, self.size, error.failure)
            raise
        return [scope.entries[str(rank)] for rank in range(self.size)]

    def _await_all(self, scope: Scope, seconds: float) -> list[int]:
        """Returns the ranks that have not come."""
        try:
            scope.wait(lambda: len(scope.entries) == self.size, seconds, self.size)
        except TimeoutError:
            scope.read(0, SECONDS_BEFORE_A_NOTICE)
        return [rank for rank in range(self.size) if str(rank) not in scope.entries]

    def open_transports(self, routes: list[Route], capacity: int) -> list[Transport]:
        if not dist.is_available():
            raise StartError("this build of torch has no Gloo; start the job with MPI")
        self._stores = [_GlooStore(self._scope(f"lane/{lane}")) for lane in range(len(routes))]
        return [
            GlooTransport(store, self.rank, self.size, route, capacity)
            for store, route in zip(self._stores, routes)
        ]


@functools.cache
def _agent(directory: Path, process_id: int) -> Client:
    """One connection for each process, so that a forked child does not talk on its parent's."""
    return Client.of_agent(directory)


def through_agent(
    directory: Path, host: str | None, rank: int, size: int, among: Sequence[int] | None
) -> Rendezvous:
    rendezvous = KeyValueRendezvous(_agent(directory, os.getpid()), rank, size, among)
    rendezvous.given_host = host
    return rendezvous
