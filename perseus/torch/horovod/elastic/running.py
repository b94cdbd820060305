"""The loop that calls a training function again after each reset."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from perseus.errors import BadCallError, HorovodInternalError, HostsUpdatedInterrupt, MismatchError
from perseus.runtime import current, elastic, termination
from perseus.torch.horovod import basics
from perseus.torch.horovod.elastic import base
from perseus.torch.horovod.elastic.base import State
from perseus.torch.horovod.elastic.checkpoints.checkpointer import Checkpointer, series_of
from perseus.torch.optim import grad_scaling

_Function = Callable[..., Any]


def run(func: _Function) -> _Function:
    """Decorates `func(state, ...)`, which must be able to go on from any committed state.

    If a worker is lost, the state goes back to its last commit. Then, or when workers are added or
    removed, the ranks regroup, take rank 0's state, and call `func` again.

    With PERSEUS_CHECKPOINT_DIR, commits also go to disk, and the first call resumes from there.
    """
    return run_fn(func, basics.restart)


def run_fn(func: _Function, reset: Callable[[], object]) -> _Function:
    """As `run`, with `reset` in place of `shutdown()` and `init()`."""

    @functools.wraps(func)
    def resilient(state: State, *args: Any, **kwargs: Any) -> Any:
        if not callable(getattr(state, "sync", None)):
            raise TypeError(f"the first argument must be a State, not {type(state).__name__}")
        grad_scaling.install()
        worker = elastic.worker()
        if worker:
            worker.report(is_finished=False)
        with contextlib.ExitStack() as cleanup:
            result = _Loop(state, reset, cleanup).run(lambda: func(state, *args, **kwargs))
        if worker:
            worker.report(is_finished=True)
        return result

    return resilient


class _Loop:
    def __init__(
        self, state: State, reset: Callable[[], object], cleanup: contextlib.ExitStack
    ) -> None:
        self._state, self._reset, self._cleanup = state, reset, cleanup
        self._worker = elastic.worker()
        # A training function may call another with the same state.
        self._checkpointer: Checkpointer | None = base.observer_of(state)
        self._is_outermost = self._checkpointer is None

    def run(self, train: Callable[[], Any]) -> Any:
        try:
            result = self._until_it_returns(train)
        except Exception:
            # The signal may have ended a process that this one needs to reach its next commit.
            if self._checkpointer and termination.is_pending():
                self._checkpointer.save_alone()
            raise
        if self._checkpointer and self._is_outermost:
            self._checkpointer.finish()
        return result

    def _until_it_returns(self, train: Callable[[], Any]) -> Any:
        has_reset = False
        while True:
            try:
                try:
                    if has_reset:
                        self._state.on_reset()
                    self._sync()
                    self._save()  # or a newcomer would go back to the state that it started with
                    if self._checkpointer:
                        self._checkpointer.note_start()
                    if self._worker:
                        self._worker.has_state = True
                    result = train()
                    current.confirm()
                    return result
                except HostsUpdatedInterrupt:
                    current.confirm()
                    self._save()  # a worker may be lost in the middle of the next sync
            except HorovodInternalError as error:
                if not _can_recover_from(error):
                    raise
                if self._worker:
                    self._worker.note_error(error)
                current.job().engine.shutdown()  # so that nothing in flight writes to the state
                self._state.restore()
            grad_scaling.abandon_steps()
            self._regroup()
            has_reset = True

    def _sync(self) -> None:
        series = series_of(self._state) if current.running() else None
        if series is None:
            return self._state.sync()
        self._checkpointer = self._checkpointer or Checkpointer(self._state, series, self._cleanup)
        self._checkpointer.sync(series)

    def _save(self) -> None:
        checkpointer = self._checkpointer
        with checkpointer.saving(is_commit=False) if checkpointer else contextlib.nullcontext():
            self._state.save()

    def _regroup(self) -> object:
        if self._checkpointer:
            self._checkpointer.settle()
        if not (self._checkpointer and self._worker):
            return self._reset()
        with contextlib.suppress(termination.Interrupted), termination.interrupting():
            return self._reset()
        if job := current.running():
            job.engine.shutdown()  # the others need not wait until this process has exited
        self._checkpointer.leave(self._checkpointer.save_alone())


def _can_recover_from(error: HorovodInternalError) -> bool:
    job = current.running()
    if job is None or isinstance(error, BadCallError):
        return False
    # With another launcher nobody could take a lost rank out of the job, or count the attempts.
    return bool(elastic.worker()) or not (isinstance(error, MismatchError) or job.engine.ending())
