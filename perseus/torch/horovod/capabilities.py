"""What this installation can do on this machine. These need no `init()`, and leave CUDA alone."""

from __future__ import annotations

import os

from perseus import _core, settings
from perseus.job import current, nccl
from perseus.torch import cuda


def cuda_built() -> bool:
    """Whether collectives can take CUDA tensors: torch sees a GPU, and the driver is new enough."""
    return cuda.has_gpu() and _core.usable_driver_version() > 0


def nccl_built() -> int:
    """NCCL's version code, such as 22809, or 0 if CUDA tensors cannot travel by NCCL."""
    job = current.running()
    transport, library = (
        getattr(job.settings, name) if job else settings.read_one(os.environ, name)
        for name in ("gpu_transport", "nccl_library")
    )
    if transport is settings.GpuTransport.CPU or not cuda_built():
        return 0
    return _core.usable_nccl_version(library, nccl.likely_paths())
