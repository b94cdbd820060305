"""Fast data-parallel training for PyTorch. Horovod's API is in `perseus.torch.horovod`.

Importing this has DistributedDataParallel reduce its gradients with Perseus, and adds the backend
"perseus" to torch.distributed. An import through the `horovod` alias does neither.
"""

import sys

from perseus import _after_import

__version__ = "0.1.0"

TYPE_CHECKING = False  # importing `typing` would be most of the time that this import takes
if TYPE_CHECKING:
    from perseus.launch.function import run as run
    from perseus.runtime.stats import Stats as Stats
    from perseus.runtime.stats import stats as stats
    from perseus.strategy import Strategy as Strategy
    from perseus.torch.ops.tracing import start_timeline as start_timeline
    from perseus.torch.ops.tracing import stop_timeline as stop_timeline

_LAZY = {
    "run": "perseus.launch.function",
    "Strategy": "perseus.strategy",
    **dict.fromkeys(("stats", "Stats"), "perseus.runtime.stats"),
    **dict.fromkeys(("start_timeline", "stop_timeline"), "perseus.torch.ops.tracing"),
}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(__import__(_LAZY[name], fromlist=[name]), name)


def _extend_torch() -> None:
    from perseus.torch import ddp

    ddp.install()


if hasattr(sys.modules.get("horovod"), "_IS_ALIAS"):  # then that is what imports this
    from perseus import _standby

    _standby.begin()
else:
    _after_import.call("torch", _extend_torch)
