"""Where NCCL is, and the variables of its own that Perseus sets. NCCL reads each only once."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

_LAUNCH_ORDER = "NCCL_LAUNCH_ORDER_IMPLICIT"
_INTERFACE = "NCCL_SOCKET_IFNAME"


def _ask_for_launch_order() -> bool:
    """Returns False if it may be too late, because torch may have used NCCL already."""
    if os.environ.get(_LAUNCH_ORDER):
        return True
    os.environ[_LAUNCH_ORDER] = "1"
    cuda = sys.modules.get("torch.cuda")
    return not (cuda and cuda.is_initialized())


_asked_in_time = _ask_for_launch_order()

# Or NCCL connects and allocates inside later collectives, when torch has taken the memory.
os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")


def orders_launches() -> bool:
    return _asked_in_time and os.environ.get(_LAUNCH_ORDER) == "1"


def likely_paths() -> list[str]:
    """Those of pip and conda, for a torch that has NCCL linked in statically."""
    folders = [*(Path(each, "nvidia/nccl/lib") for each in sys.path), Path(sys.prefix, "lib")]
    files = (folder / "libnccl.so.2" for folder in folders)
    return [str(file) for file in files if os.path.exists(file)]


def _user_chose_interface() -> bool:
    own_file = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    for file in (own_file, "/etc/nccl.conf"):
        with contextlib.suppress(OSError):
            if f"\n{_INTERFACE}=".encode() in b"\n" + Path(file).read_bytes():
                return True
    return bool(os.environ.get(_INTERFACE))


def use_interfaces(chosen: Sequence[str], detected: str | None) -> None:
    if not chosen and detected and not _user_chose_interface():
        chosen = [detected]
    if chosen:
        os.environ[_INTERFACE] = "=" + ",".join(chosen)  # without "=", eth1 would match eth10
