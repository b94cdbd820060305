"""A rank whose job was ended by another tells perseusrun, since it may be the first to exit."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from perseus import settings
from perseus.errors import StartError
from perseus.failure import Failure
from perseus.rendezvous.kv_client import Client, Scope
from perseus.rendezvous.kv_store import KeyValueStore

_SCOPE = "blame"
_SECONDS = 2.0  # the link to the launcher may be what broke


def tell_launcher(rank: int, size: int | None, failure: Failure | None) -> None:
    """`rank` is the caller's, counted as in `failure`. `size` is None if it is not known."""
    directory = os.environ.get(settings.AGENT_VARIABLE)
    if os.environ.get(settings.WORKER_VARIABLE):  # its launcher finds the culprit by itself
        return
    if not (failure and directory and _counts_as_launcher(rank, size)):
        return
    with contextlib.suppress(StartError, TimeoutError):
        client = Client.of_agent(Path(directory), _SECONDS)
        with contextlib.closing(client):
            Scope(client, _SCOPE).append(str(rank), failure.to_json().encode(), _SECONDS)


def _counts_as_launcher(rank: int, size: int | None) -> bool:
    """A job of `init(comm=...)` counts its ranks anew."""
    has_same_size = size is None or os.environ.get("HOROVOD_SIZE") == str(size)
    return has_same_size and os.environ.get("HOROVOD_RANK") == str(rank)


def read(store: KeyValueStore) -> dict[int, Failure]:
    """Those that blame another rank, by the rank that complains, in the order in which they did."""
    notes = ((int(key), Failure.from_json(value)) for key, value in store.scopes[_SCOPE])
    return {rank: failure for rank, failure in notes if failure.rank not in (None, rank)}
