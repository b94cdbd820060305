"""What mpirun runs as its ssh, for one host at a time."""

from __future__ import annotations

import getopt
import os
import sys

from perseus.launch import host_keys

_FLAGS_OF_SSH = "1246AaCfGgKkMNnqsTtVvXxYyB:b:c:D:E:e:F:I:i:J:L:l:m:O:o:P:p:Q:R:S:W:w:"


def _send_errors_to(fifo: str) -> None:
    """MPICH's mpirun exits as soon as an ssh has failed, and may not have read why."""
    fd = os.open(fifo, os.O_WRONLY | os.O_NONBLOCK)  # which fails if the launcher has gone
    os.set_blocking(fd, True)
    os.dup2(fd, 2)


def main() -> None:
    """FIFO SSH ARGUMENTS... HOST COMMAND..."""
    fifo, ssh, *arguments = sys.argv[1:]
    try:
        host_and_command = getopt.getopt(arguments, _FLAGS_OF_SSH)[1]
    except getopt.GetoptError:  # which ssh will explain
        host_and_command = []
    first = len(arguments) - len(host_and_command)
    # Intel MPI passes -q, which would hide why a login fails.
    flags = [word for word in arguments[:first] if word != "-q"]
    try:
        _send_errors_to(fifo)
        ours = host_keys.options(ssh, [*flags, *host_and_command[:1]])
        os.execvp(ssh, [ssh, *ours, *flags, *host_and_command])
    except OSError as error:
        sys.exit(f"perseusrun: cannot run {ssh}: {error}")
