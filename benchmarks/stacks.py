"""The installations that ranks are launched from. A process can load only one MPI."""

from __future__ import annotations

import dataclasses
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

_ROOT = Path(__file__).parent.parent.resolve()
_NEWEST = str(_ROOT / ".venv/bin/python")
_INTEL = _ROOT / ".envs/intel-mpi"
_DEEPSPEED = _ROOT / ".envs/deepspeed"
_DEEPSPEED_NEEDS = _ROOT / ".envs/deepspeed-needs"


@dataclasses.dataclass(frozen=True)
class Stack:
    mpirun: str
    python: str
    variables: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def start(self, ranks: int, command: list[str]) -> list[str]:
        variables = [f"{name}={value}" for name, value in self.variables.items()]
        return ["env", *variables, self.mpirun, "-np", str(ranks), self.python, *command[1:]]

    def why_unable(self, side: str) -> str | None:
        """Opens the side on one rank, which also builds what it compiles at first use."""
        command = self.start(1, [self.python, str(Path(__file__).with_name("measure.py")), side])
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        errors = [line for line in done.stderr.splitlines() if "Error" in line]
        return (errors[-1] if errors else done.stderr.strip()) if done.returncode else None


def _before(variable: str, *folders: Path) -> dict[str, str]:
    return {variable: os.pathsep.join(map(str, filter(None, [*folders, os.environ.get(variable)])))}


MPICH = Stack("mpirun", sys.executable)
OPEN_MPI = Stack(
    shutil.which("mpirun.openmpi") or "mpirun.openmpi",
    _NEWEST,
    {
        **_before("PYTHONPATH", _DEEPSPEED, _DEEPSPEED_NEEDS),
        **_before("PATH", _DEEPSPEED_NEEDS / "bin"),
        "DS_ACCELERATOR": "cpu",
        "TORCH_EXTENSIONS_DIR": str(_DEEPSPEED / "built"),
    },
)
INTEL_MPI = Stack(
    str(_INTEL / "bin/mpiexec.hydra"),
    _NEWEST,
    {
        **_before("PATH", _INTEL / "bin"),
        "I_MPI_ROOT": str(_INTEL),
        "I_MPI_FABRICS": "shm",
        "MPI4PY_LIBMPI": str(_INTEL / "lib/libmpi.so.12"),
    },
)
