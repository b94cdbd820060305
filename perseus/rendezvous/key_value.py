"""Rendezvous through the key-value store, which perseusrun keeps, or a task under srun."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from perseus.errors import StartError
from perseus.rendezvous.base import SECONDS_BEFORE_A_NOTICE, Rendezvous, place_among
from perseus.rendezvous.kv_client import Client, Scope

if TYPE_CHECKING:
    import torch.distributed as dist


class KeyValueRendezvous(Rendezvous):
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

    def _scope(self, name: str) -> Scope:
        return Scope(self._client, f"{self._prefix}/{name}", self._members)

    def allgather(self, message: bytes) -> list[bytes]:
        scope = self._scope(f"round/{self.rounds}")
        try:
            scope.append(str(self.rank), message)
            missing = self._await_all(scope, min(self.patience, SECONDS_BEFORE_A_NOTICE))
            if missing and self.patience > SECONDS_BEFORE_A_NOTICE:
                if self.rank == min(map(int, scope.entries)):
                    self.say_who_is_awaited(missing)
                missing = self._await_all(scope, self.patience - SECONDS_BEFORE_A_NOTICE)
            if missing:
                raise self.gave_up_on(missing)
        except TimeoutError as error:
            raise StartError(str(error)) from None
        return [scope.entries[str(rank)] for rank in range(self.size)]

    def _await_all(self, scope: Scope, seconds: float) -> list[int]:
        """Returns the ranks that have not come."""
        try:
            scope.wait(lambda: len(scope.entries) == self.size, seconds, self.size)
        except TimeoutError:
            scope.read(0, SECONDS_BEFORE_A_NOTICE)
        return [rank for rank in range(self.size) if str(rank) not in scope.entries]

    def address_store(self, name: str) -> dist.Store:
        from perseus.rendezvous.address_store import AddressStore

        scope = self._scope(name)

        def get(key: str, seconds: float) -> bytes:
            scope.wait(lambda: key in scope.entries, seconds)
            return scope.entries[key]

        return AddressStore(scope.append, get)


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
