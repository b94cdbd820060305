"""Which MPI mpi4py loads. A child process finds out, since importing mpi4py.MPI initialises MPI."""

from __future__ import annotations

import os
import re
import subprocess
import sys

# With this in the caller's own process, a later import of mpi4py would leave MPI uninitialised.
_PROBE = """
import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
print(MPI.Get_library_version())
"""


class UnusableMpiError(Exception):
    """mpi4py is missing, or cannot load an MPI."""


def name(seconds: float = 60.0) -> str:
    """Such as "Open MPI v4.1.4"."""
    try:
        probe = subprocess.run(
            [sys.executable, "-c", _PROBE],
            env={**os.environ, "MPI4PY_RC_INITIALIZE": "0"},  # it would overrule the probe
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=seconds,
        )
    except subprocess.TimeoutExpired:
        raise UnusableMpiError(f"loading it took more than {seconds:g} s") from None
    except OSError as error:
        raise UnusableMpiError(f"cannot run {sys.executable!r}: {error.strerror}") from None
    if probe.returncode:
        raise UnusableMpiError(_complaint(probe.stderr) or f"exit code {probe.returncode}")
    first_phrase = re.split("[,\n\0]", probe.stdout)[0]
    return " ".join(first_phrase.replace("Version:", "").split())


def family(version: str) -> str | None:
    """Open MPI or MPICH, by what a library or an mpirun says of itself. Their heirs count too."""
    if re.search("Open MPI|OpenRTE|Spectrum MPI", version):
        return "Open MPI"
    return "MPICH" if re.search(r"MPICH|HYDRA|Intel\(R\) MPI", version) else None


def _complaint(traceback: str) -> str:
    """The first line of an exception. mpi4py goes on to list every file that it tried."""
    lines = (line for line in traceback.splitlines() if not line.startswith((" ", "Traceback")))
    return next(filter(None, lines), "")


def loaded_world_size() -> int | None:
    """None unless MPI is running in this process."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not mpi.Is_initialized() or mpi.Is_finalized():
        return None
    return int(mpi.Comm.Get_size(mpi.COMM_WORLD))
