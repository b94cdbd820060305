"""Ways for a rank to be stuck until a file appears, and to learn its own line numbers."""

import ctypes
import os
import sys
import threading
import time


def here():
    caller = sys._getframe(1)
    return f"{caller.f_code.co_filename}:{caller.f_lineno}"


def busy_in_python(release):
    while not release.exists():
        pass


def asleep(release):
    while not release.exists():
        time.sleep(0.02)


def deadlocked(release):
    lock = threading.Lock()
    lock.acquire()
    threading.Thread(target=lambda: (asleep(release), lock.release())).start()
    lock.acquire()


def holding_the_gil(release):
    """A call through PyDLL keeps the GIL. A signal would end this one early, with an error."""
    command = f"until [ -e '{release}' ]; do sleep 0.02; done"
    assert ctypes.PyDLL(None).system(os.fsencode(command)) == 0
