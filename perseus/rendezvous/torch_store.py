"""Rendezvous through one of torch's stores, for torchrun and ranks that were started by hand."""

from __future__ import annotations

import contextlib
import functools
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from perseus import log
from perseus.errors import StartError
from perseus.rendezvous.base import SECONDS_BEFORE_A_NOTICE, START_TIMEOUT_SECONDS, Rendezvous
from perseus.rendezvous.polling import PollingRendezvous
from perseus.transport import resources

_PAUSE = 0.05
_TIMEOUT = timedelta(seconds=START_TIMEOUT_SECONDS)
_DESCRIPTORS_OF_A_SERVER = 12


class _Adapter:
    """A store's own `get` waits, so a counter beside each key says whether it is there.

    torch 2.1 has no `check`, and its `compare_set` corrupts Python's heap beside a second thread.
    """

    def __init__(self, store: dist.Store) -> None:
        self._store = store

    def put(self, key: str, value: bytes) -> None:
        with self._reporting_loss():
            self._store.set(key, value.decode())
            self._store.add(f"{key}/is set", 1)

    def get(self, key: str) -> bytes | None:
        with self._reporting_loss():
            return self._store.get(key) if self._store.add(f"{key}/is set", 0) else None

    @contextlib.contextmanager
    def _reporting_loss(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise StartError(f"lost the launcher's store: {error}") from error


class StoreRendezvous(PollingRendezvous):
    def __init__(
        self, store: dist.Store, rank: int, size: int, among: Sequence[int] | None
    ) -> None:
        self._whole = dist.PrefixStore("perseus", store)
        super().__init__(_Adapter(self._whole), rank, size, among)

    def job_store(self) -> dist.Store:
        """A part of the store that no other job has used, or will."""
        return dist.PrefixStore(self.prefix, self._whole)

    def address_store(self, name: str) -> dist.Store:
        return dist.PrefixStore(name, self.job_store())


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
        store = _tcp_store(address, port, rank, size if rank == 0 and not launcher_hosts else 0)
    except (RuntimeError, OSError) as error:
        raise StartError(
            f"rank {rank} cannot use the store at {address}:{port}: {error}"
        ) from error
    rendezvous = StoreRendezvous(store, rank, size, among)
    rendezvous.master_address, rendezvous.store_port = address, port
    rendezvous.takes_port = True
    return rendezvous


@functools.cache  # so that a second init() cannot race with the first one's store closing
def _tcp_store(address: str, port: int, rank: int, served: int) -> dist.Store:
    if served:
        return serve(address, port, served)
    _await_listener(address, port, speaks_up=rank < 2)
    return dist.TCPStore(address, port, timeout=_TIMEOUT)


def serve(address: str, port: int, ranks: int) -> dist.TCPStore:
    """torch's server aborts the process, or leaves callers waiting, if it lacks descriptors."""
    resources.require_descriptors(ranks + _DESCRIPTORS_OF_A_SERVER)
    return dist.TCPStore(
        address, port, is_master=True, timeout=_TIMEOUT, wait_for_workers=False, multi_tenant=True
    )


def _await_listener(address: str, port: int, speaks_up: bool) -> None:
    """The store's own attempts to connect do not hear Ctrl-C."""
    started = time.monotonic()
    while True:
        try:
            return socket.create_connection((address, port), 5).close()
        except OSError as error:
            waited = time.monotonic() - started
            if resources.is_shortage(error) or waited > START_TIMEOUT_SECONDS:
                raise
            if speaks_up and waited > SECONDS_BEFORE_A_NOTICE:
                speaks_up = False
                where = f"{address}:{port}, which rank 0 or torchrun keeps ({error})"
                log.warning(f"perseus: init() is waiting for the store at {where}")
            time.sleep(_PAUSE)


def _require_distributed() -> None:
    if not dist.is_available():
        raise StartError("this build of torch has no torch.distributed; start the job with mpirun")
