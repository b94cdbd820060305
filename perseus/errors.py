"""The errors that Perseus raises. Each names the ranks, and the tensor or variable, at fault."""


class HorovodInternalError(RuntimeError):
    """A collective failed. Unless a subclass says otherwise, the job is over."""


class ShutdownError(HorovodInternalError):
    """Some rank called `shutdown()` or exited before it took part in this operation."""


class MismatchError(HorovodInternalError):
    """The ranks asked for different things. No tensor was changed, and the job can go on."""


class StartError(HorovodInternalError):
    """The ranks could not find or reach each other."""


class NonFiniteGradientError(RuntimeError):
    """The NaN check stopped a step. No weight was changed, and the job can go on."""


class SettingsError(ValueError):
    """An environment variable has a bad value, or differs among ranks that must agree on it."""
