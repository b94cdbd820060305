"""`horovod.common.basics`."""

from __future__ import annotations

from perseus.torch.horovod import mpi_ops


class HorovodBasics:
    """The functions of `hvd` that take no tensor. All instances stand for the process's one job."""

    def __init__(self, pkg_path: object, *args: object) -> None:
        """The arguments say where Horovod's compiled library is, and have no effect."""


for _name in (
    *("init", "shutdown", "is_initialized", "start_timeline", "stop_timeline"),
    *("rank", "size", "local_rank", "local_size", "cross_rank", "cross_size", "is_homogeneous"),
    *("mpi_enabled", "mpi_threads_supported", "gloo_enabled"),
    *(f"{library}_built" for library in ("mpi", "gloo", "nccl", "ddl", "ccl", "cuda", "rocm")),
    *("Average", "Sum", "Adasum", "Min", "Max", "Product"),
):
    setattr(HorovodBasics, _name, staticmethod(getattr(mpi_ops, _name)))
