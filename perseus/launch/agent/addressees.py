"""Which of an agent's descendants a signal is for.

A *program* is one that may act on it, and gets it. Its children, such as a data loader's workers,
do not, since it needs them to reach its checkpoint. A *wrapper*, such as a script, has a program
somewhere below it, and cannot be trusted to pass the signal on.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import signal
from collections.abc import Iterable
from pathlib import Path

from perseus.launch.agent import family

_SHELLS = {"sh", "ash", "bash", "busybox", "csh", "dash", "fish", "ksh", "mksh", "tcsh", "zsh"}
# It passes a signal on to its whole process group, and ends with its command anyway.
_SPREADS_SIGNALS = "timeout"


@dataclasses.dataclass(frozen=True)
class _Process:
    pid: int
    name: str = ""  # of its executable
    has_torch: bool = False
    catches: bool = False

    @classmethod
    def read(cls, pid: int, number: int) -> _Process:
        folder = Path("/proc", str(pid))
        with contextlib.suppress(OSError):  # it has ended, or is another user's
            name = (folder / "exe").readlink().name.removesuffix(" (deleted)")
            caught = re.search(rb"SigCgt:\s*(\w+)", (folder / "status").read_bytes())
            catches = bool(caught and int(caught[1], 16) >> (number - 1) & 1)
            return cls(pid, name, b"/libtorch" in (folder / "maps").read_bytes(), catches)
        return cls(pid)


@dataclasses.dataclass
class Addressees:
    programs: list[_Process] = dataclasses.field(default_factory=list)
    wrappers: list[_Process] = dataclasses.field(default_factory=list)


def find(roots: Iterable[int] | None, number: int) -> Addressees:
    """Among these processes and their descendants, or else among all of this one's."""
    children = family.children()

    def below(pids: Iterable[int]) -> Addressees:
        found = Addressees()
        for process in (_Process.read(pid, number) for pid in pids):
            inner = Addressees() if process.has_torch else below(children.pop(process.pid, ()))
            may_act = process.catches and process.name not in (*_SHELLS, _SPREADS_SIGNALS)
            if process.has_torch or (may_act and not any(x.has_torch for x in inner.programs)):
                found.programs.append(process)
            elif inner.programs:
                found.programs += inner.programs
                found.wrappers += [process, *inner.wrappers]
        return found

    return below(children.pop(os.getpid(), ()) if roots is None else roots)


def pass_on(rank: int, number: int) -> None:
    """For a signal after which the job goes on, and so must a wrapper that has no handler."""
    found = find([rank], number)
    wrappers = [x for x in found.wrappers if x.catches and x.name != _SPREADS_SIGNALS]
    family.send([each.pid for each in (*wrappers, *found.programs)] or [-rank], number)


class Stop:
    """Gives each process that runs now a signal to end, once no program may need it any more.

    What is started later, say by a script's trap, is part of the answer to the signal.
    """

    def __init__(self, number: int, ranks: Iterable[int]) -> None:
        self._number = number
        self._unsignalled = set(family.descendants())
        self._at_the_start = frozenset(self._unsignalled)
        self._programs: set[int] = set()
        self.wrappers: set[int] = set()
        self._signal_programs()
        self.has_programs = bool(self._programs)
        self._send(set(ranks) - self.wrappers)
        family.send(self._at_the_start, signal.SIGCONT)  # or a stopped one would not hear it

    def programs_have_ended(self) -> bool:
        """One that ends may leave others behind, whose turn it then is."""
        if not all(map(family.is_alive, self._programs)):
            self._signal_programs()
        return not self._programs

    def signal_the_rest(self) -> None:
        self._send(self._unsignalled & set(family.descendants()))

    def _signal_programs(self) -> None:
        found = find(None, self._number)
        self._programs = {each.pid for each in found.programs} & self._at_the_start
        self.wrappers.update(each.pid for each in found.wrappers)
        # Wrappers first, so that a script does not go on to its next line.
        self._send(each.pid for each in found.wrappers if each.name != _SPREADS_SIGNALS)
        self._send(self._programs)

    def _send(self, pids: Iterable[int]) -> None:
        chosen = [pid for pid in pids if pid in self._unsignalled]
        self._unsignalled.difference_update(chosen)
        family.send(chosen, self._number)
