"""Where NCCL is, what it will find here, and the variables of its own that Perseus sets.

NCCL reads each variable once, for the process's first communicator, which may be torch's.
"""

from __future__ import annotations

import contextlib
import enum
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

_LAUNCH_ORDER = "NCCL_LAUNCH_ORDER_IMPLICIT"
_INTERFACE = "NCCL_SOCKET_IFNAME"
_SYSTEM = Path("/")

has_connected = False  # a communicator of Perseus's has read the variables
is_used_by_torch: Callable[[], bool] = bool  # it has made a group on NCCL, now or earlier


class LaunchOrder(enum.IntEnum):
    """As in the core."""

    UNAVAILABLE = 0
    AVAILABLE = 1
    IN_FORCE = 2


def launch_order() -> LaunchOrder:
    """Under implicit order two threads must not launch at once, which torch's may."""
    if given := variable(_LAUNCH_ORDER):
        return LaunchOrder.IN_FORCE if given == "1" else LaunchOrder.UNAVAILABLE
    is_free = not (has_connected or is_used_by_torch())
    return LaunchOrder.AVAILABLE if is_free else LaunchOrder.UNAVAILABLE


def before_connecting(orders_launches: bool) -> None:
    global has_connected
    has_connected = True
    if orders_launches:
        os.environ[_LAUNCH_ORDER] = "1"


def likely_paths() -> list[str]:
    """Those of pip and conda, for a torch that has NCCL linked in statically."""
    folders = [*(Path(each, "nvidia/nccl/lib") for each in sys.path), Path(sys.prefix, "lib")]
    files = (folder / "libnccl.so.2" for folder in folders)
    return [str(file) for file in files if os.path.exists(file)]


def variable(name: str) -> str:
    """From the environment, or else from NCCL's files of settings."""
    own_file = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    lines = [f"{name}={os.environ[name]}"] if os.environ.get(name) else []
    for file in (own_file, "/etc/nccl.conf"):
        with contextlib.suppress(OSError):
            lines += Path(file).read_text(errors="replace").splitlines()
    values = (line.partition("=")[2] for line in lines if line.startswith(f"{name}="))
    return next(values, "").strip()


def has_rdma() -> bool:
    """Whether NCCL will find a port of InfiniBand, RoCE, EFA or Slingshot that it may open."""
    if variable("NCCL_NET").lower() == "socket":
        return False
    if any(_SYSTEM.glob("dev/cxi[0-9]*")):
        return True
    for device in _SYSTEM.glob("sys/class/infiniband/*"):
        # A container may show the host's devices and have no access to them.
        verbs = (_SYSTEM / "dev/infiniband" / x.name for x in device.glob("device/*_verbs/uverbs*"))
        is_efa = (device / "device/driver").resolve().name == "efa"  # a plug-in serves those
        is_allowed = is_efa or variable("NCCL_IB_DISABLE") != "1"
        if is_allowed and any(os.access(each, os.R_OK | os.W_OK) for each in verbs):
            with contextlib.suppress(OSError):
                if any("ACTIVE" in each.read_text() for each in device.glob("ports/*/state")):
                    return True
    return False


def free_shared_memory() -> int:
    try:
        return shutil.disk_usage("/dev/shm").free
    except OSError:
        return 0


def use_interfaces(chosen: Sequence[str], detected: str | None = None) -> bool:
    """Returns whether that has changed the variable."""
    if not chosen and detected and not variable(_INTERFACE):
        chosen = [detected]
    before = os.environ.get(_INTERFACE)
    if chosen:
        os.environ[_INTERFACE] = "=" + ",".join(chosen)  # without "=", eth1 would match eth10
    return os.environ.get(_INTERFACE) != before
