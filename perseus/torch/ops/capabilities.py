"""What is usable on this machine (`*_built`), and what the running job uses.

The `*_built` functions need no `init()`, and initialise neither CUDA nor MPI.
"""

from __future__ import annotations

import functools
import os
import sys

import torch.distributed as dist

from perseus import _core, settings
from perseus.rendezvous.base import Alone
from perseus.runtime import current
from perseus.torch import cuda
from perseus.transport import mpi_library, nccl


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


def mpi_built() -> bool:
    """Whether mpi4py can load an MPI, which a job under mpirun needs."""
    return "mpi4py.MPI" in sys.modules or _mpi_loads()


@functools.cache
def _mpi_loads() -> bool:
    try:
        mpi_library.name()
    except mpi_library.UnusableMpiError:
        return False
    return True


def gloo_built() -> bool:
    """Whether torch has Gloo, which PERSEUS_TRANSPORT=gloo needs."""
    return dist.is_available() and dist.is_gloo_available()


def ddl_built() -> bool:
    """Perseus does not use IBM's DDL."""
    return False


def ccl_built() -> bool:
    """Perseus does not use Intel's oneCCL."""
    return False


def rocm_built() -> bool:
    """Collectives take no tensors on AMD's GPUs."""
    return False


def mpi_enabled() -> bool:
    """Whether MPI started the running job. False before `init()`, and for a lone process."""
    job = current.running()
    return job is not None and job.rendezvous.is_mpi


def gloo_enabled() -> bool:
    """Whether a job is running that MPI did not start, whatever its transport is."""
    return current.running() is not None and not mpi_enabled()


def mpi_threads_supported() -> bool:
    """Whether your own MPI calls may run beside collectives. ValueError if the job has no MPI."""
    # Scripts assert this before they use mpi4py, and must still run with no launcher.
    is_alone = isinstance(current.job().rendezvous, Alone)
    if not (mpi_enabled() or (is_alone and mpi_built())):
        raise ValueError("MPI is not enabled in this job; start it with mpirun")
    from mpi4py import MPI

    return MPI.Is_initialized() and MPI.Query_thread() == MPI.THREAD_MULTIPLE


def is_homogeneous() -> bool:
    """Whether all hosts have the same number of ranks. Raises ValueError before `init()`."""
    return len({len(ranks) for ranks in current.job().placement.hosts}) == 1
