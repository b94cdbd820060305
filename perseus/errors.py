"""The errors that Perseus raises. Each names the ranks, and the tensor or variable, at fault."""

from __future__ import annotations

from perseus.failure import Failure


class HorovodInternalError(RuntimeError):
    """A collective failed. Unless a subclass says otherwise, the job is over.

    `HorovodInternalError(text, failure=None)`: the `failure` says which rank has ended the job, and
    how. Like Horovod's class, this one also takes any other arguments.
    """

    def __init__(self, *args: object, failure: Failure | None = None) -> None:
        second = args[1] if len(args) == 2 else ()
        if second is None or isinstance(second, Failure):
            args, failure = args[:1], second
        super().__init__(*args)
        self.failure = failure


class ShutdownError(HorovodInternalError):
    """Some rank called `shutdown()` or exited before it took part in this operation."""


class MismatchError(HorovodInternalError):
    """The ranks asked for different things. No tensor was changed, and the job can go on."""


class BadCallError(HorovodInternalError, ValueError):
    """A ValueError for a call that Horovod answers with HorovodInternalError. Nothing changed."""


class StartError(HorovodInternalError):
    """The ranks could not find or reach each other."""


class LaunchError(RuntimeError):
    """A job that `perseus.run` launched did not start, or failed. The text is the summary."""

    def __init__(self, summary: str, exit_code: int = 1, failure: Failure | None = None) -> None:
        super().__init__(summary)
        self.exit_code = exit_code
        self.failure = failure


class NonFiniteGradientError(RuntimeError):
    """The NaN check stopped a step. No weight was changed, and the job can go on."""


class DivergenceError(RuntimeError):
    """The ranks' weights differ, or this step would not be one process's. The job can go on."""


class CheckpointError(RuntimeError):
    """The folder for checkpoints is of no use, or holds one that does not fit. No file changed."""


class SettingsError(ValueError):
    """An environment variable has a bad value, or differs among ranks that must agree on it."""


class HostsUpdatedInterrupt(RuntimeError):
    """Workers are to be added to an elastic job, or removed. `hvd.elastic.run` catches it."""

    def __init__(self, skip_sync: bool) -> None:
        super().__init__(skip_sync)
        self.skip_sync = skip_sync


class HorovodVersionMismatchError(ImportError):
    """For code that catches Horovod's. Never raised: the core is not built against torch."""

    def __init__(self, name: str, version: str, installed_version: str) -> None:
        super().__init__(name, version, installed_version, name=name)
        self.version = version
        self.installed_version = installed_version

    def __str__(self) -> str:
        return f"built for {self.name} {self.installed_version}, but this is {self.version}"
