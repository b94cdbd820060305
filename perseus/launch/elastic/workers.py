"""The workers that are alive, and which of them are to form the next generation."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Mapping

from perseus.launch.agents import AgentHandle
from perseus.rendezvous.kv_store import Reply


@dataclasses.dataclass(eq=False)
class Worker:
    number: int  # in the order of launching. Unlike its rank, it never changes
    login: str
    slot: int
    agent: AgentHandle
    rank: int | None = None  # in the current generation, whose members have one
    door: Reply | None = None  # it waits in init() for the next generation
    error: str = ""  # which has brought it there
    has_state: bool = False
    is_finished: bool = False
    is_dismissed: bool = False
    is_connecting: bool = False
    watch: Reply | None = None  # it listens for news
    silence: float | None = None  # of the job's clock, since it was heard; None if it never was

    @property
    def is_member(self) -> bool:
        return self.rank is not None

    @property
    def is_starting(self) -> bool:
        return not self.is_member and self.door is None

    def __str__(self) -> str:
        who = f"rank {self.rank}" if self.is_member else "a new worker"
        prefix = "" if self.rank == self.number else f" (output [{self.number}])"
        return f"{who}{prefix} on host {self.agent.label}"


class Workers:
    def __init__(self, most: int | None) -> None:
        self.by_number: dict[int, Worker] = {}
        self.seconds = 0.0  # the job's clock, by which workers are waited for
        self._most = most

    def count_time(self, seconds: float, longest_pause: float) -> None:
        """None passes while all have been silent for `longest_pause`: the job is suspended."""
        heard = {each: each.silence for each in self if each.silence is not None}
        if heard and min(heard.values()) >= longest_pause:
            return
        self.seconds += seconds
        for worker, silence in heard.items():
            worker.silence = silence + seconds

    def __iter__(self) -> Iterator[Worker]:
        """Oldest first, and none that has been dismissed."""
        return iter([each for each in self.by_number.values() if not each.is_dismissed])

    def members(self) -> list[Worker]:
        return [each for each in self if each.is_member]

    def wanted(self, slots: Mapping[str, int]) -> list[Worker]:
        return [each for each in self if each.slot < slots.get(each.login, 0)][: self._most]

    def vacancies(self, slots: Mapping[str, int], closed: Collection[str]) -> dict[str, list[int]]:
        """A slot stays taken until its last worker has gone, and with it its hold on a GPU."""
        taken = {(each.login, each.slot): each for each in self.by_number.values()}
        room = sum(slots.values()) if self._most is None else self._most
        room -= len(self.wanted(slots))
        found: dict[str, list[int]] = {}
        for login, count in slots.items():
            for slot in range(0 if login in closed else count):
                holder = taken.get((login, slot))
                if room <= 0 or (holder and holder.is_dismissed):
                    break
                if holder is None:
                    found.setdefault(login, []).append(slot)
                    room -= 1
        return found


def present(wanted: list[Worker]) -> list[Worker]:
    """Those who can take part, by rank. A host's slots fill in order, as they stand for GPUs."""
    late = [each for each in wanted if each.is_starting]
    chosen = [
        each
        for each in wanted
        if each.is_member
        or not any(other.login == each.login and other.slot <= each.slot for other in late)
    ]
    seniority: dict[str, int] = {}
    for each in sorted(chosen, key=lambda each: not each.has_state):
        seniority.setdefault(each.login, len(seniority))
    return sorted(chosen, key=lambda each: (seniority[each.login], each.slot))
