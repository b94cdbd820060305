"""Starting and ending the job, and this rank's place in it."""

from __future__ import annotations

import contextlib
import operator
import os
from collections.abc import Iterable
from typing import Any

import torch

from perseus import formats
from perseus.errors import HorovodInternalError
from perseus.runtime import current, elastic
from perseus.strategy import Strategy
from perseus.torch.compat import data_loader
from perseus.torch.horovod.process_sets import ProcessSet as ProcessSet
from perseus.torch.horovod.process_sets import (
    add_static,
    as_ranks,
    global_process_set,
    is_communicator,
)
from perseus.torch.ops import joining
from perseus.torch.optim import grad_scaling
from perseus.torch.reducer import loss_scale

_last_arguments: tuple[Any, Any] = None, None
_last_folder = ""


def init(comm: Any = None, process_sets: Any = None, *, strategy: Strategy | None = None) -> None:
    """Joins the job that the launcher started; with none, makes a job of one rank.

    All ranks must call it. It may follow `shutdown()`. If the job is running, it only adds sets.

    Args:
        comm: A list of the launched ranks, or an mpi4py communicator, that make up the job. Only
            these call `init`, and others may make up jobs of their own.
        process_sets: A list of `ProcessSet` to register, or "dynamic", which is the default.
        strategy: Not in Horovod. As `strategy.apply()` before the call.
    """
    if isinstance(process_sets, str) and process_sets.lower() == "dynamic":
        process_sets = None
        os.environ["HOROVOD_DYNAMIC_PROCESS_SETS"] = "1"
    global _last_arguments, _last_folder
    if strategy is not None:
        if is_initialized():
            raise ValueError("the job is running, and its settings cannot change: call shutdown()")
        strategy.apply()
    if is_initialized():
        return add_static(process_sets) if process_sets else None
    _last_arguments = (
        comm,
        list(process_sets) if isinstance(process_sets, Iterable) else process_sets,
    )
    with contextlib.suppress(OSError):  # it may have been deleted
        _last_folder = os.getcwd()
    _start(*_last_arguments)


def _start(comm: Any, process_sets: Any) -> None:
    by_mpi = is_communicator(comm)
    while not is_initialized():
        current.init(comm if by_mpi or comm is None else as_ranks(comm, "comm") or None)
        global_process_set.ranks = list(current.world().ranks)
        global_process_set.mpi_comm = comm if by_mpi else None
        if current.job().settings.residual_variables:
            grad_scaling.follow()
        if current.job().settings.checkpoint_dir:
            data_loader.shield_workers()
        try:
            add_static(process_sets or ())  # even a rank with no sets, lest the others wait for it
        except HorovodInternalError as error:
            worker = elastic.worker()
            if worker is None:
                raise
            worker.note_error(error)
            shutdown()


def restart() -> None:
    """A newcomer to an elastic job calls `init` as the survivors once did."""
    shutdown()
    with formats.paths_from(_last_folder):
        _start(*_last_arguments)


def shutdown() -> None:
    """Ends the job, as exiting does. A collective on another rank then fails, naming this one."""
    current.shutdown()


def is_initialized() -> bool:
    return current.running() is not None


def rank() -> int:
    """This process's number, from 0. Like its kin, raises ValueError before `init()`."""
    return current.job().placement.rank


def size() -> int:
    """The number of ranks."""
    return current.job().placement.size


def local_rank() -> int:
    """This rank's number among those of its host."""
    return current.job().placement.local_rank


def local_size() -> int:
    """The number of ranks on this host."""
    return len(current.job().placement.local_ranks)


def cross_rank() -> int:
    """This rank's number among those with the same local rank."""
    return current.job().placement.cross_ranks.index(rank())


def cross_size() -> int:
    """The number of hosts that have a rank with this local rank."""
    return len(current.job().placement.cross_ranks)


def join(device: Any = -1) -> int:
    """Waits until all ranks have called it, and returns the one that did so last.

    Meanwhile this rank adds nothing to the others' allreduces, though Average still divides by the
    full size. `device` is the GPU to use for that, if the rank has not used one yet.
    """
    if isinstance(device, (str, torch.device)):
        device = torch.device(device).index
    gpu = -1 if device is None else operator.index(device)
    return joining.join(gpu if gpu >= 0 else None)


def set_loss_scale(scale: float) -> None:
    """Says what the loss is multiplied by from now on, other than by torch's GradScaler.

    Only accumulation, downsampling and PowerSGD need to know, and only if the factor changes.
    """
    loss_scale.declare(scale)


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Has rank 0 record its collectives in a file for Perfetto, in place of any earlier one."""
    job = current.job()
    if job.placement.rank == 0:
        job.timeline.start(file_path, bool(mark_cycles))


def stop_timeline() -> None:
    """Completes the file, as `shutdown()` does."""
    current.job().timeline.stop()
