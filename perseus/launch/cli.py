"""perseusrun as a process: its exit code, and the signals that it gets."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Sequence
from types import FrameType

from perseus import __version__
from perseus.errors import LaunchError
from perseus.launch import arguments as command_line
from perseus.launch.agent import seconds_to_stop
from perseus.launch.elastic.supervisor import ElasticSupervisor
from perseus.launch.fixed import FixedSupervisor
from perseus.launch.plan import LaunchPlan
from perseus.launch.supervisor import REPEAT_SECONDS
from perseus.quoting import shorten
from perseus.rendezvous.kv_store import KeyValueStore
from perseus.transport.loop import Loop

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2)
_LONGEST_CLEAN_UP = 15.0  # after the ranks' time is up
_LONGEST_KILL = 3.0


def _describe_build() -> str:
    """In horovodrun's layout, which scripts search for "[X] PyTorch"."""
    import perseus.torch.horovod as hvd

    mpi, gloo = hvd.mpi_built(), hvd.gloo_built()
    sections = {
        "Frameworks": {"TensorFlow": False, "PyTorch": True, "MXNet": False},
        "Controllers": {"MPI": mpi, "Gloo": gloo},
        "Tensor Operations": {
            "NCCL": bool(hvd.nccl_built()),
            "DDL": False,
            "CCL": False,
            "MPI": mpi,
            "Gloo": gloo,
        },
    }
    lines = [f"Perseus v{__version__}:"]
    for title, items in sections.items():
        lines += ["", f"Available {title}:"]
        lines += [f"    [{'X' if has else ' '}] {name}" for name, has in items.items()]
    return "\n".join(lines)


def _fill_standard_descriptors() -> None:
    """A daemon may have closed them, and a pipe of ours must not pass for one."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(fd)


def _set_last_resort(number: int, longest_end: float) -> None:
    """Stuck on output that nobody takes, the launcher just exits, and the agents clear up."""
    handler = signal.getsignal(number)

    def set_alarm_first(number: int, frame: FrameType | None) -> None:
        left = signal.getitimer(signal.ITIMER_REAL)[0]
        if not left:
            signal.signal(signal.SIGALRM, lambda *_: os._exit(128 + number))
            signal.setitimer(signal.ITIMER_REAL, longest_end)
        elif number == signal.SIGINT and left < longest_end - REPEAT_SECONDS:
            signal.setitimer(signal.ITIMER_REAL, min(left, _LONGEST_KILL))
        handler(number, frame)  # type: ignore[misc, operator]

    signal.signal(number, set_alarm_first)


def _launch(plan: LaunchPlan) -> None:
    _fill_standard_descriptors()
    loop = Loop()
    ending = [
        each for each in _ENDING if signal.getsignal(each) is not signal.SIG_IGN
    ]  # as by nohup
    with contextlib.ExitStack() as cleanup:
        supervisor = (ElasticSupervisor if plan.limits else FixedSupervisor)(
            plan, loop, KeyValueStore(), cleanup
        )
        cleanup.enter_context(loop.on_signals(ending, supervisor.interrupt))
        cleanup.enter_context(loop.on_signals(_PASSED_ON, supervisor.pass_on))
        longest_end = seconds_to_stop(signal.SIGTERM, plan.environment()) + _LONGEST_CLEAN_UP
        for number in ending:
            _set_last_resort(number, longest_end)
        cleanup.callback(signal.setitimer, signal.ITIMER_REAL, 0)
        supervisor.run()


def main(arguments: Sequence[str] | None = None) -> int:
    parser = command_line.make_parser()
    parsed = command_line.parse(parser, sys.argv[1:] if arguments is None else arguments)
    if parsed.check_build:
        print(_describe_build())
        return 0
    try:
        _launch(command_line.make_plan(parsed))
    except ValueError as error:
        parser.error(str(error))
    except LaunchError as error:
        with contextlib.suppress(OSError):
            os.write(2, f"perseusrun: {error}\n".encode(errors="backslashreplace"))
        return error.exit_code
    except OSError as error:  # such as too many open files, for a great many hosts
        print(f"perseusrun: {shorten(str(error), 300)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0
