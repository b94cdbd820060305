"""The loop that calls a training function again after each reset."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from perseus.errors import BadCallError, HorovodInternalError, HostsUpdatedInterrupt, MismatchError
from perseus.runtime import current, elastic
from perseus.torch.horovod import basics
from perseus.torch.horovod.elastic.base import State
from perseus.torch.optim import grad_scaling

_Function = Callable[..., Any]


def run(func: _Function) -> _Function:
    """Decorates `func(state, ...)`, which must be able to go on from any committed state.

    If a worker is lost, the state goes back to its last commit. Then, or when workers are added or
    removed, the ranks regroup, take rank 0's state, and call `func` again.
    """
    return run_fn(func, basics.restart)


def run_fn(func: _Function, reset: Callable[[], object]) -> _Function:
    """As `run`, with `reset` in place of `shutdown()` and `init()`."""

    @functools.wraps(func)
    def resilient(state: State, *args: Any, **kwargs: Any) -> Any:
        if not callable(getattr(state, "sync", None)):
            raise TypeError(f"the first argument must be a State, not {type(state).__name__}")
        grad_scaling.install()
        worker, has_reset = elastic.worker(), False
        if worker:
            worker.report(is_finished=False)
        while True:
            try:
                try:
                    if has_reset:
                        state.on_reset()
                    state.sync()
                    state.save()  # or a newcomer would go back to the state that it started with
                    if worker:
                        worker.has_state = True
                    result = func(state, *args, **kwargs)
                    current.confirm()
                    break
                except HostsUpdatedInterrupt:
                    current.confirm()
                    state.save()  # a worker may be lost in the middle of the next sync
            except HorovodInternalError as error:
                if not _can_recover_from(error):
                    raise
                if worker:
                    worker.note_error(error)
                current.job().engine.shutdown()  # so that nothing in flight writes to the state
                state.restore()
            grad_scaling.abandon_steps()
            reset()
            has_reset = True
        if worker:
            worker.report(is_finished=True)
        return result

    return resilient


def _can_recover_from(error: HorovodInternalError) -> bool:
    job = current.running()
    if job is None or isinstance(error, BadCallError):
        return False
    # With another launcher nobody could take a lost rank out of the job, or count the attempts.
    return bool(elastic.worker()) or not (isinstance(error, MismatchError) or job.engine.ending())
