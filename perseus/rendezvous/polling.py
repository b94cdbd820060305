"""Rendezvous through another program's store, which is asked again and again.

Such a store outlives a job, and holds the keys of earlier ones: torchrun keeps it when it restarts
the ranks, and its count of restarts differs between nodes. So the ranks agree on a new prefix by
handshake. Each leaves a nonce under its rank, and rank 0 leaves the prefix under each nonce.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Protocol

from perseus.rendezvous.base import SECONDS_BEFORE_A_NOTICE, GlooRendezvous, place_among

if TYPE_CHECKING:
    import torch.distributed as dist

_FIRST_PAUSE = 0.001
_LONGEST_PAUSE = 0.05
_PAUSE_FOR_EACH_RANK = 0.002  # so that a large job does not flood the store


class Store(Protocol):
    """Both raise StartError if the store is gone."""

    def put(self, key: str, value: bytes) -> None: ...

    def get(self, key: str) -> bytes | None: ...


class PollingRendezvous(GlooRendezvous):
    def __init__(self, store: Store, rank: int, size: int, among: Sequence[int] | None) -> None:
        members = list(among or range(size))
        self.rank, self.size = place_among(members, rank, size), len(members)
        self._store = store
        self._job = "all" if members == list(range(size)) else _digest(members)
        self.prefix = secrets.token_hex(12) if self.rank == 0 else ""
        self._answered: set[bytes] = set()

    def allgather(self, message: bytes) -> list[bytes]:
        self.prefix = self.prefix or self._ask_for_prefix()
        self._store.put(self._key("from", self.rank), message)
        return self._combine() if self.rank == 0 else self._read_combined()

    def _key(self, what: str, rank: int) -> str:
        return f"{self.prefix}/{self.rounds}/{what}/{rank}"

    def _ask_for_prefix(self) -> str:
        nonce = secrets.token_hex(12)
        self._store.put(f"hello/{self._job}/{self.rank}", nonce.encode())
        return self._gather({0: f"answer/{nonce}"})[0].decode()

    def _answer(self, ranks: Iterable[int]) -> None:
        """Nobody reads the answer to an old nonce, and its rank stays among these."""
        for rank in ranks if self.rounds == 1 else ():
            nonce = self._store.get(f"hello/{self._job}/{rank}")
            if nonce and nonce not in self._answered:
                self._answered.add(nonce)
                self._store.put(f"answer/{nonce.decode()}", self.prefix.encode())

    def _combine(self) -> list[bytes]:
        ranks = range(self.size)
        found = self._gather({rank: self._key("from", rank) for rank in ranks}, self._answer)
        messages = [found[rank] for rank in ranks]
        self._store.put(self._key("all", 0), json.dumps([x.decode() for x in messages]).encode())
        # This rank may keep the store, and be about to raise and exit.
        self._gather({rank: self._key("read", rank) for rank in ranks[1:]})
        return messages

    def _read_combined(self) -> list[bytes]:
        combined = self._gather({0: self._key("all", 0)})[0]
        self._store.put(self._key("read", self.rank), b"1")
        return [text.encode() for text in json.loads(combined)]

    def _gather(
        self, keys: dict[int, str], meanwhile: Callable[[list[int]], object] = len
    ) -> dict[int, bytes]:
        """By rank, the value of its key. `meanwhile` gets the ranks that are still missing."""
        found: dict[int, bytes] = {}
        has_complained = False
        for waited in self._turns():
            values = ((rank, self._store.get(keys[rank])) for rank in keys.keys() - found)
            found.update({rank: value for rank, value in values if value is not None})
            missing = sorted(keys.keys() - found)
            if not missing:
                break
            meanwhile(missing)
            if waited > self.patience:
                raise self.gave_up_on(self._silent_ranks() or missing)
            # Rank 1 speaks up for a rank 0 that has not come.
            if waited > SECONDS_BEFORE_A_NOTICE and not has_complained:
                has_complained = True
                if self.rank == (0 if self.prefix else 1):
                    self.say_who_is_awaited(missing)
        return found

    def _silent_ranks(self) -> list[int]:
        ranks = range(self.size) if self.prefix else ()
        return [rank for rank in ranks if self._store.get(self._key("from", rank)) is None]

    def _turns(self) -> Iterator[float]:
        """The seconds waited so far. Polling hears Ctrl-C, unlike the waits of torch's stores."""
        pause, longest = _FIRST_PAUSE, max(_LONGEST_PAUSE, _PAUSE_FOR_EACH_RANK * self.size)
        waited = 0.0  # by the pauses and not the clock, which runs on while a job is suspended
        while True:
            yield waited
            time.sleep(pause)
            waited, pause = waited + pause, min(2 * pause, longest)

    def _address_store(self, name: str) -> dist.Store:
        from perseus.rendezvous.address_store import AddressStore

        def get(key: str, seconds: float) -> bytes:
            for _ in itertools.takewhile(lambda waited: waited < seconds, self._turns()):
                if (value := self._store.get(f"{self.prefix}/{name}/{key}")) is not None:
                    return value
            raise TimeoutError("timed out waiting for another rank's address")

        return AddressStore(
            lambda key, value: self._store.put(f"{self.prefix}/{name}/{key}", value), get
        )


def _digest(members: list[int]) -> str:
    return hashlib.sha256(repr(members).encode()).hexdigest()[:16]
