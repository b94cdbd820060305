"""A rank whose job was ended by another tells perseusrun, since it may be the first to exit."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
from pathlib import Path

from perseus import settings
from perseus.errors import StartError
from perseus.rendezvous.kv_client import Client, Scope
from perseus.rendezvous.kv_store import KeyValueStore

_SCOPE = "blame"
_SECONDS = 2.0  # the link to the launcher may be what broke


@dataclasses.dataclass(frozen=True)
class Blame:
    culprit: int
    cause: str

    @property
    def is_silent(self) -> bool:
        """If so, the culprit is not on its way out."""
        return "is frozen" in self.cause


def tell_launcher(rank: int, size: int, cause: bytes) -> None:
    launched = [os.environ.get(name) for name in ("HOROVOD_RANK", "HOROVOD_SIZE")]
    directory = os.environ.get(settings.AGENT_VARIABLE)
    if os.environ.get(settings.WORKER_VARIABLE):  # its launcher finds the culprit by itself
        return
    # In a job of some ranks, the numbers are not the launcher's.
    if not (cause and directory) or launched != [str(rank), str(size)]:
        return
    with contextlib.suppress(StartError, TimeoutError):
        client = Client.of_agent(Path(directory), _SECONDS)
        with contextlib.closing(client):
            Scope(client, _SCOPE).append(str(rank), cause, _SECONDS)


def read(store: KeyValueStore) -> dict[int, Blame]:
    """By the rank that complains, in the order in which they did."""
    blames = {}
    for key, value in store.scopes[_SCOPE]:
        cause = value.decode(errors="replace")
        named = re.match(r"rank (\d+) ", cause)  # as a cause with a culprit begins
        if named and named[1] != key:
            blames[int(key)] = Blame(int(named[1]), cause)
    return blames
