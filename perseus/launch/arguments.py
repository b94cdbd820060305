"""The command line of perseusrun, which is that of horovodrun."""

from __future__ import annotations

import argparse
import functools
import re
import shlex
import sys
from collections.abc import Sequence
from typing import NoReturn

from perseus import __version__
from perseus.formats import integer
from perseus.launch import bounds, pasted, tuning
from perseus.launch.elastic.limits import Limits
from perseus.launch.plan import LaunchPlan, choose_hosts
from perseus.quoting import first_few, quote, shorten

_LONGEST_MESSAGE = 800


def _count(text: str, least: int = 1) -> int:
    """A tighter limit is checked where `perseus.run` passes too."""
    try:
        return int(integer(least, bounds.LARGEST_NUMBER).parse(text))
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{quote(text)} is not a whole number of at least {least} and at most "
            f"{bounds.LARGEST_NUMBER}"
        ) from None


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Some of argparse's own messages quote a whole argument."""
        super().error(shorten(message, _LONGEST_MESSAGE))


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="perseusrun",
        usage="%(prog)s [--gloo|--mpi] -np N [-H HOST:N,... | --hostfile F] [--] COMMAND...",
        description="Runs N ranks of a command, on this host or on several.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("-np", "--num-proc", type=_count, metavar="N", help="how many ranks")
    add("-H", "--hosts", metavar="HOST:N,...", help="hosts and their slots (default: this host)")
    add("-hostfile", "--hostfile", metavar="F", help="a file with a line for each host")
    controller = parser.add_mutually_exclusive_group().add_argument
    controller(
        "--gloo",
        dest="controller",
        action="store_const",
        const="gloo",
        help="start ranks over ssh (the default)",
    )
    controller(
        "--mpi",
        dest="controller",
        action="store_const",
        const="mpi",
        help="start ranks with mpirun",
    )
    controller(
        "--jsrun", dest="controller", action="store_const", const="jsrun", help=argparse.SUPPRESS
    )
    add("-p", "--ssh-port", type=_count, metavar="PORT", help="the same on all hosts")
    add("-i", "--ssh-identity-file", metavar="F", help="the private key for ssh")
    add(
        "--start-timeout",
        type=tuning.amount,
        metavar="SECONDS",
        help="for all hosts to answer (default: 30)",
    )
    add(
        "--network-interface",
        "--network-interfaces",
        action="append",
        default=[],
        metavar="NAMES",
        help="for traffic between hosts",
    )
    add("--mpi-args", default="", metavar="WORDS", help="more arguments for mpirun")
    add("--binding-args", default="", metavar="WORDS", help="the same, in place of --bind-to none")
    add("--tcp", action="store_true", help="keep NCCL off InfiniBand")
    add("--output-filename", metavar="DIR", help="also write DIR/rank.N/stdout and stderr")
    add("--no-prefix", action="store_true", help="leave the rank out of each line of output")
    add(
        "-prefix-timestamp",
        "--prefix-output-with-timestamp",
        action="store_true",
        help="begin each line with the time",
    )
    add("--config-file", metavar="F", help="settings in YAML; flags win over it")
    add("--verbose", action="store_true", help="show the commands that start the hosts")
    add("-cb", "--check-build", action="store_true", help="list what is available, and exit")
    add("-v", "--version", action="version", version=__version__)
    add("--disable-cache", action="store_true", help=argparse.SUPPRESS)  # there is none
    _add_elastic_flags(parser)
    tuning.add_flags(parser)
    return parser


def _add_elastic_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "an elastic job, which either of the first two asks for"
    ).add_argument
    add(
        "--min-np",
        "--min-num-proc",
        type=_count,
        metavar="N",
        help="with fewer, wait (default: -np)",
    )
    add("--host-discovery-script", metavar="F", help="prints the hosts that are there now")
    add("--max-np", "--max-num-proc", type=_count, metavar="N", help="(default: all slots)")
    add(
        "--slots-per-host",
        type=_count,
        metavar="N",
        help="where the script gives none (default: 1)",
    )
    add(
        "--elastic-timeout",
        type=tuning.amount,
        metavar="SECONDS",
        help="to wait for workers (default: 600)",
    )
    add(
        "--reset-limit",
        type=functools.partial(_count, least=0),
        metavar="N",
        help="fail rather than regroup more often",
    )
    add(
        "--blacklist-cooldown-range",
        type=tuning.amount,
        nargs=2,
        metavar=("LEAST", "MOST"),
        help="seconds for which a failed host is left out (default: for good)",
    )


def _limits(parsed: argparse.Namespace) -> Limits | None:
    others = (
        "max_np",
        "slots_per_host",
        "elastic_timeout",
        "reset_limit",
        "blacklist_cooldown_range",
    )
    flags = [f"--{name.replace('_', '-')}" for name in others if getattr(parsed, name) is not None]
    if parsed.min_np is None and parsed.host_discovery_script is None:
        _warn("no effect without --min-np or --host-discovery-script", flags)
        return None
    if parsed.slots_per_host and parsed.host_discovery_script is None:
        _warn("no effect without --host-discovery-script", ["--slots-per-host"])
    return Limits(
        parsed.num_proc,
        parsed.min_np or parsed.num_proc,
        parsed.max_np,
        parsed.host_discovery_script,
        parsed.slots_per_host,
        parsed.elastic_timeout,
        parsed.reset_limit,
        parsed.blacklist_cooldown_range,
    )


def parse(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> argparse.Namespace:
    options, command = pasted.split(parser, arguments)
    return parser.parse_args(options, argparse.Namespace(command=command))


def split_words(text: str, what: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise ValueError(f"{what} is {quote(text)}: {error}") from None


def _warn(text: str, names: Sequence[str]) -> None:
    if names:
        print(f"perseusrun: {text}: {first_few(names)}", file=sys.stderr)


def make_plan(parsed: argparse.Namespace) -> LaunchPlan:
    """Raises ValueError for what cannot work."""
    if parsed.controller == "jsrun":
        raise ValueError("--jsrun is not available: give the command to jsrun itself")
    if parsed.num_proc is None:
        raise ValueError("-np, the number of ranks, is required")
    bounds.require_count("-np", parsed.num_proc, 1, bounds.MOST_RANKS)
    if not parsed.command:
        raise ValueError("no command to run")
    config = tuning.read_config(parsed.config_file) if parsed.config_file else {}
    values = config | {key: value for key, value in vars(parsed).items() if value is not None}
    uses_mpi = values.get("controller") == "mpi"
    for_mpi = {"--mpi-args": parsed.mpi_args, "--binding-args": parsed.binding_args}
    _warn("unknown in the config file, and ignored", tuning.unknown_keys(config))
    _warn("nothing to tune", tuning.idle_flags(values))
    _warn(
        "no effect without --mpi", [flag for flag, text in for_mpi.items() if text and not uses_mpi]
    )
    # Under horovodrun a shell reads the command, so it may begin by setting a variable.
    sets_variable = re.match(r"[A-Za-z_]\w*=", parsed.command[0])
    limits = _limits(parsed)
    return LaunchPlan(
        command=["env", *parsed.command] if sets_variable else parsed.command,
        hosts=choose_hosts(parsed.num_proc, parsed.hosts, parsed.hostfile, limits),
        variables=tuning.variables(values) | ({"NCCL_IB_DISABLE": "1"} if parsed.tcp else {}),
        start_timeout=parsed.start_timeout,
        ssh_port=parsed.ssh_port,
        ssh_identity_file=parsed.ssh_identity_file,
        interfaces=" ".join(parsed.network_interface).replace(",", " ").split(),
        uses_mpi=uses_mpi,
        mpi_arguments=[word for flag, text in for_mpi.items() for word in split_words(text, flag)],
        output_folder=parsed.output_filename,
        has_prefixes=not parsed.no_prefix,
        has_timestamps=parsed.prefix_output_with_timestamp,
        is_verbose=parsed.verbose,
        limits=limits,
    )
