"""Keeps a DataLoader's workers alive through a SIGTERM that the whole job gets.

Torch has such a worker die, and its parent then raises at once, before any next commit.
"""

from __future__ import annotations

import functools
import os
import signal
import threading

from torch.utils.data._utils import signal_handling


def _exit_if_the_parent_asks(parent: int) -> None:
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent and os.getppid() == parent:
        pass
    os._exit(0)


@functools.cache
def shield_workers() -> None:
    """Those that are forked from now on."""
    original = signal_handling._set_worker_signal_handlers

    def set_handlers() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        original()
        threading.Thread(target=_exit_if_the_parent_asks, args=[os.getppid()], daemon=True).start()

    signal_handling._set_worker_signal_handlers = set_handlers
