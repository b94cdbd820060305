"""Starts two ranks on this host, and believes only what both of them report."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Sequence

from perseus import settings
from perseus.check.finding import Finding, problem
from perseus.launch import deadline

SIZE = 2
PERSEUSRUN = (sys.executable, "-m", "perseus.launch", "--no-prefix")

_LINES_SHOWN = 20

# The check may itself run inside a job, which its ranks must not try to join.
_OF_AN_OUTER_JOB = {
    "RANK",
    "WORLD_SIZE",
    settings.RENDEZVOUS_VARIABLE,
    settings.variable_of("use_ddp_launcher"),
    settings.variable_of("master_port"),
}
_PREFIXES_OF_AN_OUTER_JOB = ("OMPI_COMM_", "MV2_COMM_", "PMI_", "SLURM_", "TORCHELASTIC_")

# Open MPI refuses to run as root, or with more ranks than cores, unless it is told to.
_FOR_OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def success_of(rank: int) -> str:
    return f"rank {rank} of {SIZE} got the right results"


def _environment(gpus: int) -> dict[str, str]:
    environment = {
        name: text
        for name, text in os.environ.items()
        if name not in _OF_AN_OUTER_JOB and not name.startswith(_PREFIXES_OF_AN_OUTER_JOB)
    }
    environment.pop(settings.variable_of("timeline"), None)  # it may hold a real job's
    if 0 < gpus < SIZE:  # the ranks share a GPU, which NCCL refuses
        environment[settings.variable_of("gpu_transport")] = "cpu"
    return {**_FOR_OPEN_MPI, "OMP_NUM_THREADS": "1", **environment}


def run(name: str, launcher: Sequence[str], gpus: int, seconds: float) -> Finding:
    rank = [sys.executable, "-m", "perseus.check.rank", str(gpus), str(math.ceil(seconds) + 1)]
    outcome = deadline.run([*launcher, "-np", str(SIZE), *rank], seconds, _environment(gpus))
    silent = [rank for rank in range(SIZE) if success_of(rank) not in outcome.output]
    if outcome.failure or silent:
        reason = outcome.failure or f"no result from rank {silent[0]}"
        last_lines = outcome.output.strip().splitlines()[-_LINES_SHOWN:]
        return problem(name, "\n".join([f"failed: {reason}", *last_lines]))
    summaries = [line for line in outcome.output.splitlines() if line.startswith("perseus: GPU")]
    tensors = "host and CUDA tensors" if gpus else "host tensors"
    return Finding(name, "\n".join([f"passed on {SIZE} ranks, with {tensors}", *summaries]))
