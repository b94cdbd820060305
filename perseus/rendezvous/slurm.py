"""The tasks of an srun that offers no MPI. Rank 0 keeps the store, on a port that all derive."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import os
import re
import socket
import sys
import threading
import time
from collections.abc import Mapping, Sequence

from perseus import settings
from perseus.errors import SettingsError, StartError
from perseus.rendezvous.base import START_TIMEOUT_SECONDS, Rendezvous
from perseus.rendezvous.key_value import SECONDS_BEFORE_A_NOTICE, KeyValueRendezvous
from perseus.rendezvous.kv_client import Client
from perseus.rendezvous.kv_store import KeyValueStore
from perseus.transport import between_hosts
from perseus.transport.handshake import Door, greet
from perseus.transport.loop import Loop
from perseus.transport.messages import Link

_PORTS = range(20000, 32000)  # below those that Linux hands out
_PORTS_TRIED = 8
_LONGEST_PAUSE = 1.0
_MOST_REBUFFS = 4
_OF_THE_STEP = ("JOB_ID", "STEP_ID", "RESTART_COUNT", "SRUN_COMM_PORT", "JOB_UID")


def first_node(node_list: str) -> str:
    """Of a list such as "gpu[03-05,09],login1"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).partition(",")[0]


@dataclasses.dataclass(frozen=True)
class _Step:
    address: str
    ports: tuple[int, ...]
    is_on_one_node: bool
    secret: bytes


def _describe(environment: Mapping[str, str]) -> _Step:
    nodes = environment.get("SLURM_STEP_NODELIST") or environment.get("SLURM_JOB_NODELIST", "")
    is_on_one_node = (
        environment.get("SLURM_STEP_NUM_NODES") == "1" or nodes == first_node(nodes) != ""
    )
    address = "127.0.0.1" if is_on_one_node else environment.get("MASTER_ADDR") or first_node(nodes)
    if not address:
        raise SettingsError(
            "srun has not set SLURM_STEP_NODELIST: set MASTER_ADDR to rank 0's host"
        )
    identity = repr([environment.get(f"SLURM_{name}") for name in _OF_THE_STEP]).encode()
    first = int.from_bytes(hashlib.sha256(identity).digest(), "little")
    ports = tuple(_PORTS[(first + index) % len(_PORTS)] for index in range(_PORTS_TRIED))
    chosen = settings.read_one(environment, "master_port")
    secret = os.fsencode(environment.get(settings.SECRET_VARIABLE, "")) + identity
    return _Step(address, (chosen,) if chosen else ports, is_on_one_node, secret)


def _listen(step: _Step) -> socket.socket:
    address = step.address if step.is_on_one_node else None
    for port in step.ports[:-1]:
        with contextlib.suppress(SettingsError):
            return between_hosts.listen(address, port, True)
    return between_hosts.listen(address, step.ports[-1], True)


def _keep_store(listener: socket.socket, own: socket.socket, secret: bytes, size: int) -> None:
    loop, store = Loop(), KeyValueStore()

    def serve(rank: int, connection: socket.socket) -> None:
        link = Link.over(loop, connection)
        link.on_message = lambda request, body: store.serve(request, body, link.send)
        link.on_close = lambda: store.note_exit(rank, "")

    serve(0, own)
    with contextlib.closing(Door(loop, listener, secret, serve, range(1, size))) as door:
        loop.run(lambda: not door.missing)
    loop.run(lambda: False)


@functools.cache  # the key-value store serves every init() of this process
def _connect(step: _Step, rank: int, size: int) -> Client:
    if rank == 0:
        own, served = socket.socketpair()
        arguments = (_listen(step), served, step.secret, size)
        threading.Thread(
            target=_keep_store, args=arguments, name="perseus-store", daemon=True
        ).start()
        return Client(own, "rank 0")
    return Client(_call_rank_zero(step, rank), "rank 0")


def _call_rank_zero(step: _Step, rank: int) -> socket.socket:
    started, pause, rebuffs, has_complained = time.monotonic(), 0.02, 0, False
    where = f"{step.address}, port {step.ports[0]}"
    while time.monotonic() < started + START_TIMEOUT_SECONDS:
        for port in step.ports:
            with contextlib.suppress(OSError), contextlib.ExitStack() as attempt:
                link = attempt.enter_context(socket.create_connection((step.address, port), 5))
                rebuffs += 1
                greet(link, step.secret, rank)
                attempt.pop_all()
                return link
        if len(step.ports) == 1 and rebuffs >= _MOST_REBUFFS:
            raise StartError(f"another program listens at {where}: change PERSEUS_MASTER_PORT")
        if (
            rank == 1
            and not has_complained
            and time.monotonic() > started + SECONDS_BEFORE_A_NOTICE
        ):
            has_complained = True
            print(f"perseus: init() is waiting for rank 0 at {where}", file=sys.stderr)
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
    raise StartError(
        f"rank 0 did not answer at {where}, within {START_TIMEOUT_SECONDS:g} s. If it is on "
        "another node, set MASTER_ADDR"
    )


def through_srun(
    environment: Mapping[str, str], rank: int, size: int, among: Sequence[int] | None
) -> Rendezvous:
    step = _describe(environment)
    rendezvous = KeyValueRendezvous(_connect(step, rank, size), rank, size, among)
    rendezvous.master_address, rendezvous.store_port = step.address, step.ports[0]
    return rendezvous
