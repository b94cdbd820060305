"""A checkpoint's sections: the state that all ranks share, and then what is each rank's own.

That is its residuals or, under local steps, its host's whole state. A section is empty if another
serves for it, or if its rank could not be reached.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from perseus.runtime import current
from perseus.runtime.job import Job
from perseus.torch.horovod.elastic.checkpoints.contents import Contents
from perseus.torch.horovod.elastic.checkpoints.encoding import Encoded, decode
from perseus.torch.horovod.elastic.checkpoints.files import Header
from perseus.torch.ops import rows
from perseus.torch.ops.handles import Handle


def _has_local_steps(job: Job) -> bool:
    return bool(job.settings.local_steps) and len(job.placement.hosts) > 1


def _own(contents: Contents, with_exchanges: bool) -> dict[str, Any]:
    wires = {name: each.wire_state(with_exchanges) for name, each in contents.optimizers.items()}
    return {"wires": wires}


def send(contents: Contents, job: Job, writer: int) -> Handle | None:
    """All ranks call this, and none waits. The writer's own section stays where it is."""
    placement, is_local = job.placement, _has_local_steps(job)
    if placement.size == 1 or not (is_local or job.settings.residual_variables):
        return None
    data = torch.empty(0, dtype=torch.uint8, device="cpu")
    if placement.rank != writer and (not is_local or placement.rank == placement.leader):
        own = _own(contents, True) | ({"state": contents.saved()} if is_local else {})
        data = torch.cat(list(Encoded(own).pieces()))
    splits = [len(data) * (rank == writer) for rank in range(placement.size)]
    return rows.alltoall(data, splits, "sections of a checkpoint", job.comms.world)


class Outgoing:
    """Made in a commit, and gone through in the background."""

    def __init__(self, contents: Contents, job: Job, others: Handle | None) -> None:
        self._shared = Encoded(contents.saved())
        self._own = Encoded(_own(contents, others is not None))
        self._others, self._placement = others, job.placement
        self.tensors = self._shared.tensors
        self._header = {
            "leaders": job.placement.leaders,
            "has_local_steps": _has_local_steps(job),
            "has_residuals": bool(job.settings.residual_variables),
            "facts": contents.facts,
        }

    def collect(self) -> tuple[Header, Iterator[torch.Tensor]]:
        received = torch.empty(0, dtype=torch.uint8, device="cpu")
        counts = [0] * self._placement.size
        if self._others:
            self._others.wait_passively()
            received, splits = self._others.result()
            counts = splits.tolist()
        rank = self._placement.rank
        before = sum(counts[:rank])
        counts[rank] = self._own.size

        def pieces() -> Iterator[torch.Tensor]:
            yield from self._shared.pieces()
            yield received[:before]
            yield from self._own.pieces()
            yield received[before:]

        return {"sections": [self._shared.size, *counts], **self._header}, pieces()


class Incoming:
    """One rank's share of a checkpoint."""

    def __init__(self, header: Header) -> None:
        self._job = job = current.job()
        self._leaders: list[int] = header["leaders"]
        self._was_local: bool = header["has_local_steps"]
        self._present = [rank for rank, size in enumerate(header["sections"][1:]) if size]
        self._is_same_job = tuple(self._leaders) == job.placement.leaders
        self._sections: dict[int, torch.Tensor] = {}  # by rank, and the shared one as -1
        self.has_other_size = len(self._leaders) != job.placement.size
        self.lacks_ranks = header["has_residuals"] and len(self._present) < len(self._leaders)

    def _inherited(self) -> list[int]:
        """The ranks whose residuals this one takes over."""
        return self._present[self._job.placement.rank :: self._job.placement.size]

    def offer(self, index: int, section: torch.Tensor) -> None:
        """It keeps those that it needs."""
        if index - 1 in (-1, self._present[0], *self._inherited()) or self._was_local:
            self._sections[index - 1] = section

    def _by_host(self) -> dict[int, dict[str, Any]]:
        """By its leader, each saved host's state and wire states."""
        owns = {self._leaders[rank]: rank for rank in self._present}
        hosts = {leader: decode(self._sections[rank]) for leader, rank in owns.items()}
        return {
            leader: own if "state" in own else {**own, "state": decode(self._sections[-1])}
            for leader, own in hosts.items()
        }

    def _can_go_on(self, hosts: Sequence[dict[str, Any]]) -> bool:
        """Whether each host can take up local steps exactly where it was."""
        if not (self._is_same_job and _has_local_steps(self._job)):
            return False
        moments = {
            tuple(wire["local_steps"] if wire["is_whole"] else None for wire in wires)
            for wires in (filter(None, each["wires"].values()) for each in hosts)
        }
        is_level = len(moments) == 1 and None not in moments.pop()
        return is_level and len(hosts) == len(self._job.placement.hosts)

    def load(self, contents: Contents) -> bool:
        """Returns whether the hosts' states differ on purpose, so that a sync would undo this."""
        if self._was_local:
            hosts = self._by_host()
            is_exact = self._can_go_on(list(hosts.values()))
            own = hosts[self._job.placement.leader if is_exact else min(hosts)]
            weighted = [(self._leaders.count(x), hosts[x]["state"]) for x in sorted(hosts)]
            contents.load(own["state"] if is_exact else contents.mean_of(weighted))
            inherited, is_same_job = [], is_exact
        else:
            contents.load(decode(self._sections[-1]))
            inherited = [decode(self._sections[rank]) for rank in self._inherited()]
            own = inherited[0] if inherited else decode(self._sections[self._present[0]])
            is_exact, is_same_job = False, self._is_same_job
        growth = self._job.placement.size / len(self._present)
        for name, handler in contents.optimizers.items():
            shares = [each["wires"][name] for each in inherited]
            handler.load_wire_state(own["wires"][name], shares, growth, is_same_job)
        return is_exact
