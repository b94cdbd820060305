"""Whether mpi4py's library can use the process management interface (PMI) that srun offers.

A library that cannot do so aborts the process in MPI_Init, or starts a world of one. So a child
process tries it, against sockets that stand in for Slurm's: a library that calls them speaks PMI.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import select
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping

from perseus import clock
from perseus.transport.mpi_library import loaded_world_size

_PROBE = "from mpi4py import MPI; print(MPI.COMM_WORLD.Get_size())"
_SECONDS = 60.0


def slurms_step(environment: Mapping[str, str]) -> str | None:
    """Such as "12.0", if the PMI in the environment says that it is Slurm's."""
    name = environment.get("PMIX_NAMESPACE") or environment.get("PMI_JOBID", "")
    named = re.fullmatch(r"(?:slurm\.pmix\.)?(\d+\.\d+)", name)
    return named[1] if named else None


def is_offered(environment: Mapping[str, str]) -> bool:
    """By this step: an srun inside another inherits the variables of that one's PMI."""
    own = ".".join(environment.get(f"SLURM_{each}_ID", "") for each in ("JOB", "STEP"))
    is_there = "PMI_SIZE" in environment or "PMIX_RANK" in environment
    return is_there and slurms_step(environment) in (None, own)


def is_usable(tasks: int) -> bool:
    size = loaded_world_size()
    return _tries_it(tasks) if size is None else size == tasks


@functools.cache
def _tries_it(tasks: int) -> bool:
    if "PMI_CONTROL_PORT" in os.environ:  # Cray's, which only Cray's MPI is offered
        return True
    with contextlib.ExitStack() as cleanup:
        listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
        ours, theirs = map(cleanup.enter_context, socket.socketpair())
        output = cleanup.enter_context(tempfile.TemporaryFile())
        child = subprocess.Popen(
            [sys.executable, "-c", _PROBE],
            env=_redirected(listener.getsockname()[1], theirs.fileno()),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
        )
        cleanup.callback(child.wait)
        cleanup.callback(child.kill)
        for seconds in clock.steps(_SECONDS):
            if select.select([listener, ours], [], [], seconds)[0]:
                return True
            if child.poll() is not None:
                break
        else:
            return True  # only slow to load, and the other tasks may have found it usable
        output.seek(0)
        # Slurm's own libpmi reaches srun by other ways.
        return output.read().split()[-1:] == [b"%d" % tasks]


def _redirected(port: int, fd: int) -> dict[str, str]:
    """A client would also take a place in the PMIx server's shared memory, which has none spare."""
    variables = {"MPI4PY_RC_INITIALIZE": "1", "PMIX_GDS_MODULE": "hash"}
    for name, text in os.environ.items():
        if name.startswith("PMIX_SERVER_URI"):
            variables[name] = f"{text.partition(';')[0]};tcp4://127.0.0.1:{port}"
        elif name == "PMI_FD":
            variables[name] = str(fd)
        elif not name.startswith(("PMIX_DSTORE", "PMIX_SERVER_TMPDIR")):
            variables.setdefault(name, text)
    return variables
