"""The tasks of an srun that offers no MPI. One of them keeps the store, on a port that all derive.

That is the first task of the step's first node. No variable tells a task where rank 0 is, and a
heterogeneous step or `-m arbitrary` may have it on any node.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import os
import re
import socket
import time
from collections.abc import Mapping, Sequence

from perseus import log, settings
from perseus.errors import SettingsError, StartError
from perseus.rendezvous.base import (
    SECONDS_BEFORE_A_NOTICE,
    SPARE_DESCRIPTORS,
    START_TIMEOUT_SECONDS,
    Rendezvous,
)
from perseus.rendezvous.key_value import KeyValueRendezvous
from perseus.rendezvous.kv_client import Client
from perseus.rendezvous.kv_store import KeyValueStore
from perseus.transport import between_hosts, interfaces, resources
from perseus.transport.handshake import Door, greet
from perseus.transport.loop import Loop
from perseus.transport.messages import Link

_PORTS = range(20000, 32000)  # below those that Linux hands out
_PORTS_TRIED = 8
_LONGEST_PAUSE = 1.0
_MOST_REBUFFS = 4
# Not srun's own port, which differs between the components of a heterogeneous step.
_OF_THE_STEP = ("JOB_ID", "STEP_ID", "RESTART_COUNT", "JOB_UID")


def first_node(node_list: str) -> str:
    """Of a list such as "gpu[03-05,09],login1"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).partition(",")[0]


@dataclasses.dataclass(frozen=True)
class _Step:
    addresses: tuple[str, ...]
    ports: tuple[int, ...]
    is_on_one_node: bool
    secret: bytes
    may_keep_store: bool


def _describe(environment: Mapping[str, str]) -> _Step:
    nodes = environment.get("SLURM_STEP_NODELIST") or environment.get("SLURM_JOB_NODELIST", "")
    node, master = first_node(nodes), environment.get("MASTER_ADDR", "")
    is_on_one_node = environment.get("SLURM_STEP_NUM_NODES") == "1" or nodes == node != ""
    addresses = (
        ("127.0.0.1",) if is_on_one_node else tuple(filter(None, dict.fromkeys((master, node))))
    )
    if not addresses:
        raise SettingsError(
            "srun has not set SLURM_STEP_NODELIST: set MASTER_ADDR to rank 0's host"
        )
    # Where the nodes' names do not resolve, MASTER_ADDR is the one way, and leads to rank 0.
    if "SLURMD_NODENAME" in environment and not is_on_one_node and interfaces.resolve(node):
        is_first = environment.get("SLURM_LOCALID", "0") == "0"
        may_keep_store = is_first and environment["SLURMD_NODENAME"] == node
    else:
        may_keep_store = environment.get("SLURM_PROCID") == "0"
    identity = repr([environment.get(f"SLURM_{name}") for name in _OF_THE_STEP]).encode()
    first = int.from_bytes(hashlib.sha256(identity).digest(), "little")
    ports = tuple(_PORTS[(first + index) % len(_PORTS)] for index in range(_PORTS_TRIED))
    chosen = settings.read_one(environment, "master_port")
    secret = os.fsencode(environment.get(settings.SECRET_VARIABLE, "")) + identity
    return _Step(addresses, (chosen,) if chosen else ports, is_on_one_node, secret, may_keep_store)


def _keep_store(step: _Step, listener: socket.socket, rank: int, size: int) -> socket.socket:
    """Returns this task's own connection to it."""
    loop, store = Loop(), KeyValueStore()
    own, served = socket.socketpair()

    def serve(rank: int, connection: socket.socket) -> None:
        link = Link.over(loop, connection)
        link.on_message = lambda request, body: store.serve(request, body, link.send)
        link.on_close = lambda: store.note_exit(rank, "")

    def run() -> None:
        serve(rank, served)
        others = set(range(size)) - {rank}
        with contextlib.closing(Door(loop, listener, step.secret, serve, others)) as door:
            loop.run(lambda: not door.missing)
        loop.run(lambda: False)

    resources.start_thread("perseus-store", run)
    return own


@functools.cache  # the store serves every init() of this process
def _connect(step: _Step, rank: int, size: int) -> tuple[Client, bool]:
    """And whether this task keeps the store."""
    if step.may_keep_store:
        resources.allow_more_descriptors(size)
        resources.require_descriptors(size + 2 + SPARE_DESCRIPTORS)
    started, pause, rebuffs, has_complained = time.monotonic(), 0.02, 0, False
    where = f"{' or '.join(step.addresses)}, port {step.ports[0]}"
    while time.monotonic() < started + START_TIMEOUT_SECONDS:
        for port in step.ports:
            link, obstacle = _try_port(step, port, rank, size)
            if link:
                keeps_store = link.family == socket.AF_UNIX
                return Client(link, "the task that keeps the step's store"), keeps_store
        rebuffs += bool(obstacle)
        if rebuffs >= _MOST_REBUFFS and (step.may_keep_store or len(step.ports) == 1):
            raise StartError(f"{obstacle} at {where}: change PERSEUS_MASTER_PORT")
        if rank < 2 and not has_complained and time.monotonic() > started + SECONDS_BEFORE_A_NOTICE:
            has_complained = True
            log.warning(f"perseus: init() is waiting for the first task at {where}")
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
    raise StartError(
        f"the first task did not answer at {where}, within {START_TIMEOUT_SECONDS:g} s. If the "
        "nodes cannot reach each other by name, set MASTER_ADDR to rank 0's host"
    )


def _try_port(step: _Step, port: int, rank: int, size: int) -> tuple[socket.socket | None, str]:
    """A connection to the store, or else what is in the way at this port, if anything."""
    obstacle = ""
    # Each component of a heterogeneous step has a first task, and two may share the node.
    if step.may_keep_store:
        try:
            address = step.addresses[0] if step.is_on_one_node else None
            return _keep_store(step, between_hosts.listen(address, port, True), rank, size), ""
        except SettingsError as error:
            obstacle = f"cannot listen ({getattr(error.__context__, 'strerror', error)})"
    for address in step.addresses:
        with contextlib.ExitStack() as attempt:
            try:
                link = attempt.enter_context(socket.create_connection((address, port), 5))
                obstacle = obstacle or "another program listens"
                greet(link, step.secret, rank)
            except (OSError, UnicodeError) as error:
                if resources.is_shortage(error):
                    raise
            else:
                attempt.pop_all()
                return link, ""
    return None, obstacle


class _StepRendezvous(KeyValueRendezvous):
    def __init__(self, step: _Step, rank: int, size: int, among: Sequence[int] | None) -> None:
        client, self._keeps_store = _connect(step, rank, size)
        super().__init__(client, rank, size, among)
        self.master_address, self.store_port = step.addresses[0], step.ports[0]

    def allgather(self, message: bytes) -> list[bytes]:
        """The store ends with its keeper, which may be about to exit, so that task reads last."""
        messages = super().allgather(message)
        receipts = self._scope(f"read/{self.rounds}")
        with contextlib.suppress(StartError, TimeoutError):  # the next step finds out
            receipts.append(str(self.rank), b"")
            if self._keeps_store:
                self._await_all(receipts, SECONDS_BEFORE_A_NOTICE)
        return messages


def through_srun(
    environment: Mapping[str, str], rank: int, size: int, among: Sequence[int] | None
) -> Rendezvous:
    return _StepRendezvous(_describe(environment), rank, size, among)
