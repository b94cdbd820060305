"""Starting and stopping the timeline of all ranks, and its backward passes."""

from __future__ import annotations

import functools

from perseus import _core
from perseus.runtime import job as jobs
from perseus.runtime import timeline
from perseus.runtime.paths import path_for
from perseus.torch.compat import autograd
from perseus.torch.ops import objects


class _Passes:
    def note(self, backward: autograd.Backward) -> None:
        for each in timeline.recording():
            backward.exits.callback(each.end_backward, _core.Moment())


@functools.cache
def _follow_passes() -> _Passes:
    passes = _Passes()
    autograd.observe(passes.note)
    return passes


def install() -> None:
    timeline.start_listeners.append(_follow_passes)


def _widest_job() -> jobs.Job:
    if not (running := jobs.running()):
        raise ValueError(
            "a timeline needs a job: call this after hvd.init(), after "
            'init_process_group("perseus"), or after making a DDP model'
        )
    return max(reversed(running), key=lambda job: job.placement.size)


def _agree(job: jobs.Job, name: str, error: Exception | None = None) -> None:
    """All ranks wait for each other here, and raise rank 0's error."""
    if error := objects.allgather_object(error, name, job.comms.world)[0]:
        raise error


def _stop_all() -> None:
    """A wider job may have started since the timeline did."""
    for job in jobs.running():
        job.timeline.stop()


def start_timeline(path: timeline.AnyPath, mark_cycles: bool = False) -> None:
    """All ranks call this. Rank 0 writes their events to `path`, in place of any earlier one."""
    job, error = _widest_job(), None
    is_first = job.placement.rank == 0
    try:
        if is_first:
            path = path_for(path, job.rendezvous.shown(0))  # each subgroup may have its own job
            timeline.require_writable(path)
    except (OSError, TypeError, ValueError) as caught:
        error = caught
    _agree(job, "perseus.start_timeline", error)
    _stop_all()
    try:
        if is_first:
            job.timeline.start(path, bool(mark_cycles), has_all_ranks=True)
    except OSError as caught:
        error = caught
    _agree(job, "perseus.start_timeline", error)
    if not is_first:
        job.timeline.take_part(bool(mark_cycles))


def stop_timeline() -> None:
    """All ranks call this. The file is complete when it returns, as it is when the job ends."""
    _widest_job().comms.world.channel.barrier("perseus.stop_timeline")
    _stop_all()
