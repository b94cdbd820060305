"""Rendezvous through another program's store, which is asked again and again.

Such a store outlives a job, and holds the keys of earlier ones: torchrun keeps it when it restarts
the ranks, and its count of restarts differs between nodes. So the ranks agree on a new prefix by
handshake. Rank 0 posts a roll call, each rank signs it with a nonce, and rank 0 leaves the prefix
under each nonce.

torchrun may also restart one node while the others wait here. So a rank signs every call that it
sees, and rank 0 calls twice: an early signer may have been killed before the last rank came.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Protocol

from perseus.rendezvous.base import SECONDS_BEFORE_A_NOTICE, Rendezvous, place_among

if TYPE_CHECKING:
    import torch.distributed as dist

_FIRST_PAUSE = 0.001
_LONGEST_PAUSE = 0.05
_PAUSE_FOR_EACH_RANK = 0.002  # so that a large job does not flood the store


class Store(Protocol):
    """Both raise StartError if the store is gone."""

    def put(self, key: str, value: bytes) -> None: ...

    def get(self, key: str) -> bytes | None: ...


class PollingRendezvous(Rendezvous):
    def __init__(self, store: Store, rank: int, size: int, among: Sequence[int] | None) -> None:
        members = list(among or range(size))
        self.rank, self.size = place_among(members, rank, size), len(members)
        self._store = store
        self._job = "all" if members == list(range(size)) else _digest(members)
        self.prefix = ""
        self._call = ""  # the last that this rank has posted or signed

    def allgather(self, message: bytes) -> list[bytes]:
        self.prefix = self.prefix or (self._call_roll() if self.rank == 0 else self._await_prefix())
        self._store.put(self._key("from", self.rank), message)
        return self._combine() if self.rank == 0 else self._read_combined()

    def _key(self, what: str, rank: int) -> str:
        return f"{self.prefix}/{self.rounds}/{what}/{rank}"

    def _call_roll(self) -> str:
        for _ in range(2):
            self._call = secrets.token_hex(12)
            self._store.put(f"call/{self._job}", self._call.encode())
            nonces = self._gather({rank: f"{self._call}/{rank}" for rank in range(1, self.size)})
        prefix = secrets.token_hex(12)
        for nonce in nonces.values():
            self._store.put(f"answer/{nonce.decode()}", prefix.encode())
        return prefix

    def _await_prefix(self) -> str:
        nonce = secrets.token_hex(12)

        def sign() -> None:
            call = (self._store.get(f"call/{self._job}") or b"").decode()
            if call != self._call:
                self._call = call
                self._store.put(f"{call}/{self.rank}", nonce.encode())

        return self._gather({0: f"answer/{nonce}"}, sign)[0].decode()

    def _combine(self) -> list[bytes]:
        ranks = range(self.size)
        found = self._gather({rank: self._key("from", rank) for rank in ranks})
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
        self, keys: dict[int, str], meanwhile: Callable[[], None] = lambda: None
    ) -> dict[int, bytes]:
        """By rank, the value of its key."""
        found: dict[int, bytes] = {}
        has_complained = False
        for waited in self._turns():
            values = ((rank, self._store.get(keys[rank])) for rank in keys.keys() - found)
            found.update({rank: value for rank, value in values if value is not None})
            missing = sorted(keys.keys() - found)
            if not missing:
                break
            meanwhile()
            if waited > self.patience:
                raise self.gave_up_on(self._silent_ranks() or missing)
            if waited > SECONDS_BEFORE_A_NOTICE and not has_complained:
                has_complained = True
                # Rank 1 speaks up for a rank 0 that has not come.
                if self.rank == 0 or (self.rank == 1 and not (self.prefix or self._silent_ranks())):
                    self.say_who_is_awaited(missing)
        return found

    def _silent_ranks(self) -> list[int]:
        if self.prefix:
            keys = {rank: self._key("from", rank) for rank in range(self.size)}
        else:
            keys = {rank: f"{self._call}/{rank}" for rank in range(1, self.size) if self._call}
        return [rank for rank, key in keys.items() if self._store.get(key) is None]

    def _turns(self) -> Iterator[float]:
        """The seconds waited so far. Polling hears Ctrl-C, unlike the waits of torch's stores."""
        pause, longest = _FIRST_PAUSE, max(_LONGEST_PAUSE, _PAUSE_FOR_EACH_RANK * self.size)
        waited = 0.0  # by the pauses and not the clock, which runs on while a job is suspended
        while True:
            yield waited
            time.sleep(pause)
            waited, pause = waited + pause, min(2 * pause, longest)

    def address_store(self, name: str) -> dist.Store:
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
