"""From a process that was just launched to a running engine."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import secrets
import socket
from collections.abc import Iterator, Mapping
from typing import Any

from perseus import __version__, _core, log, settings
from perseus.errors import StartError
from perseus.rendezvous import blame, detection, launchers, mpi_guard
from perseus.rendezvous.base import SPARE_DESCRIPTORS, Rendezvous, failure_of
from perseus.runtime import crash, linking, stats, summary, timeline
from perseus.runtime.communicators import Communicators
from perseus.runtime.gpu import GpuSetup
from perseus.runtime.job import Job
from perseus.runtime.metrics import MetricsFile
from perseus.runtime.summary import FrontEnd
from perseus.runtime.timeline import Timeline
from perseus.status import sockets
from perseus.transport import between_hosts, interfaces, nccl, resources
from perseus.transport.base import Network, Route
from perseus.transport.inside_host import HostLinks
from perseus.transport.placement import Placement, machine_id

_SHORTEST_TIME_SLICE = 100_000  # nanoseconds


def start(environment: Mapping[str, str], among: Any = None) -> Job:
    """All ranks call this. If it fails on one, it raises the same error on all."""
    given = detection.launchers_variables(environment)
    launch = detection.detect(given)
    with _naming_shortage(launch.rank):
        rendezvous = launchers.meet(given, launch, among)
    if not rendezvous.is_mpi:
        rendezvous.size_unknown_to_mpi = launch.size or 1
    return start_at(rendezvous, environment)


def start_at(
    rendezvous: Rendezvous, environment: Mapping[str, str], front_end: FrontEnd = FrontEnd.HOROVOD
) -> Job:
    try:
        with _naming_shortage(rendezvous.shown(rendezvous.rank)), contextlib.ExitStack() as cleanup:
            return _Startup(environment, rendezvous, cleanup).run(front_end)
    except StartError as error:
        blame.tell_launcher(rendezvous.rank, rendezvous.size, error.failure)
        raise


@contextlib.contextmanager
def _naming_shortage(rank: int) -> Iterator[None]:
    """For a rank that has too little left to tell the others."""
    try:
        yield
    except Exception as error:
        if getattr(error, "failure", None) or not resources.is_shortage(error):
            raise
        raise failure_of(rank, socket.gethostname(), resources.explain(error)) from error


def _core_options(given: settings.Settings, cores: int) -> _core.Options:
    options = _core.Options()
    options.lanes = given.lanes
    options.two_level = given.mode is settings.Mode.TWO_LEVEL
    options.cores = cores
    if given.fusion_bytes is not None:
        options.fusion_bytes = given.fusion_bytes
    checks = not given.no_stall_check
    options.reports_stalls = checks and given.log_level <= settings.LogLevel.WARNING
    options.set_seconds(given.timeout, checks * given.stall_warning, checks * given.stall_limit)
    return options


def _describe_job(placement: Placement) -> dict[str, object]:
    return {
        "version": __version__,
        "ranks": placement.size,
        "hosts": len(placement.hosts),
        "settings": stats.stats().settings,
    }


class _Startup:
    """The sockets opened here are closed at the end; the engine keeps copies of its own."""

    def __init__(
        self, environment: Mapping[str, str], rendezvous: Rendezvous, cleanup: contextlib.ExitStack
    ) -> None:
        self._environment = environment
        self._rendezvous = rendezvous
        self._cleanup = cleanup
        self._rank = rendezvous.rank
        self._host = HostLinks(self._rank, cleanup)
        self._listener: socket.socket | None = None  # of rank 0
        self._streams: _core.TcpWiring | None = None  # of a leader's control channel
        self._transport = settings.Transport.AUTO
        self._network: Network | None = None
        self._address: str | None = None  # by which this host reaches the others

    def run(self, front_end: FrontEnd) -> Job:
        """Whatever can fail on one rank is a step of `everyone`, so that all hear the cause."""
        everyone = self._rendezvous.everyone
        self._cards = cards = everyone(self._introduce)
        self._compare(cards)
        self._secret = bytes.fromhex(cards[0]["secret"])
        self._is_on_one_machine = len({card["machine"] for card in cards}) == 1
        neighbours = {
            rank: card["socket"]
            for rank, card in enumerate(cards[: self._rank])
            if card["given_host"] == self._rendezvous.given_host
        }
        leaders = everyone(lambda: self._host.find_leader(neighbours))
        self._placement = placement = Placement(self._rank, tuple(leaders))
        invitation = everyone(self._link_inside_host)[0]

        topology = _core.Topology(
            self._rank,
            placement.host_of_rank,
            [cards[ranks[0]]["host"] for ranks in placement.hosts],
        )
        topology.show_as([self._rendezvous.shown(rank) for rank in range(placement.size)])
        cores = resources.cores_among(cards[rank] for rank in placement.local_ranks)
        options = _core_options(self._settings, max(math.floor(cores), 1))
        options.status_socket = sockets.name_of(self._secret, self._rank)
        with contextlib.ExitStack() as self._on_failure:
            if len(placement.hosts) > 1:
                self._link_hosts(invitation)
            everyone(lambda: self._start_engine(topology, options, front_end))
            if self._rank != 0 and cards[0]["has_timeline_of_all"]:
                self._job.timeline.take_part(self._settings.mark_cycles)
            self._on_failure.pop_all()
        crash.watch(self._job)
        if self._rank == 0:
            self._announce(front_end)
        return self._job

    def _link_hosts(self, invitation: dict[str, Any]) -> None:
        everyone = self._rendezvous.everyone
        self._transport = linking.choose_transport(self._settings, self._rendezvous)
        # For the threads that start from here on: while they wait for a core, the link is idle.
        _core.set_time_slice(_SHORTEST_TIME_SLICE)
        self._cleanup.callback(_core.set_time_slice, 0)
        hosts = linking.Linking(self._rendezvous, self._placement, self._secret, self._cleanup)
        self._address, self._streams = hosts.link_leaders(self._listener, invitation)
        names = self._settings.interfaces or (None,)
        links_each = max(card["interfaces"] for card in self._cards) or 1
        route = Route([names[link % len(names)] for link in range(links_each)], self._address)
        self._network = hosts.open_network(self._transport, route, self._settings.lanes)
        self._on_failure.callback(self._network.close)
        everyone(hosts.require_descriptors)

    def _start_engine(
        self, topology: _core.Topology, options: _core.Options, front_end: FrontEnd
    ) -> None:
        host, placement, network = self._host, self._placement, self._network
        links = [(rank, s.fileno()) for rank, s in host.links.items()]
        labels = [card["host"] for card in self._cards]
        no_rdma = {rank: labels[rank] for rank, card in enumerate(self._cards) if not card["rdma"]}
        gpu = GpuSetup(self._settings, placement, self._address, no_rdma, front_end)
        engine = _core.start(
            topology, options, host.memory_fd, host.wake_fd, links, self._streams, network, gpu
        )
        self._on_failure.callback(engine.shutdown)
        self._on_failure.callback(engine.fail, "the job could not start")
        stats.note_settings(self._settings)
        metrics = None
        if path := self._settings.metrics_file:
            metrics = MetricsFile(path, self._rendezvous.shown(self._rank), labels[self._rank])
            self._on_failure.callback(metrics.close)
        self._job = Job(
            self._settings,
            placement,
            engine,
            self._rendezvous,
            network,
            Communicators(engine, placement, self._settings),
            Timeline(engine, functools.partial(_describe_job, placement)),
            labels,
            gpu,
            metrics,
        )
        if self._timeline:
            path, has_all_ranks = self._timeline
            self._job.timeline.start(path, self._settings.mark_cycles, has_all_ranks)

    def _announce(self, front_end: FrontEnd) -> None:
        line = summary.of_job(
            self._settings, self._placement, self._rendezvous, self._transport, front_end
        )
        log.info(line + summary.of_idle(self._environment))
        log.debug(summary.of_settings(self._settings))

    def _introduce(self) -> dict[str, Any]:
        resources.require_descriptors(1 + SPARE_DESCRIPTORS)  # or this host would seem another
        mpi_guard.watch(self._rendezvous.size_unknown_to_mpi)
        self._settings = settings.read(self._environment)
        log.take_level_from(self._environment)
        self._timeline = timeline.asked_for(self._settings, self._rank)
        given = "interfaces" in self._settings.given
        inherited = settings.inherited_interfaces(self._environment)[0]
        variable = settings.variable_of("interfaces") if given else inherited
        # A variable that was meant for something else must not stop a job that needs no network.
        self._interface_variable = variable
        if given:
            self._chosen_address()
        for name in self._settings.nccl_interfaces:
            interfaces.address_of(name, settings.variable_of("nccl_interfaces"))
        return {
            "version": __version__,
            "host": self._rendezvous.host_label,
            "given_host": self._rendezvous.given_host,
            "machine": machine_id(),
            "socket": self._host.listen(),
            "interfaces": len(self._settings.interfaces),
            "rdma": nccl.has_rdma(),
            **resources.own_cores(),
            "settings": self._settings.shared_values(),
            "given": self._settings.shared_texts(),
            "unknown": settings.unknown_names(self._environment),
            "has_timeline_of_all": bool(self._timeline and self._timeline[1]),
            "secret": secrets.token_hex(32) if self._rank == 0 else None,
        }

    def _compare(self, cards: list[dict[str, Any]]) -> None:
        for rank, card in enumerate(cards):
            if card["version"] != cards[0]["version"]:
                raise StartError(
                    f"rank 0 runs Perseus {cards[0]['version']}, but rank {rank} on host "
                    f"{card['host']} runs {card['version']}"
                )
        if self._rank == 0:
            for name in sorted({name for card in cards for name in card["unknown"]}):
                log.warn(settings.about_unknown(name), UserWarning)
        settings.require_agreement([card["settings"] for card in cards])
        # To tuning, and on a GPU, it matters whether a variable was set, if only on some hosts.
        given = {name: text for card in cards for name, text in card["given"].items()}
        self._settings = dataclasses.replace(
            self._settings, given=given | dict(self._settings.given)
        )

    def _chosen_address(self) -> str | None:
        """Checks every interface that the user named, and returns the address of the first."""
        addresses = [
            interfaces.address_of(name, self._interface_variable)
            for name in self._settings.interfaces
        ]
        return addresses[0] if addresses else None

    def _link_inside_host(self) -> dict[str, Any] | None:
        """Rank 0 also opens its port, and returns where the other hosts can call it."""
        self._host.connect(self._placement, self._secret)
        several_hosts = len(self._placement.hosts) > 1
        if several_hosts and self._rank == self._placement.leader:  # whom the others will wait for
            resources.require_descriptors(len(self._placement.hosts) if self._rank == 0 else 1)
        chosen = self._chosen_address() if several_hosts else None
        if not several_hosts or (self._is_on_one_machine and not chosen):
            chosen = "127.0.0.1"
        rendezvous = self._rendezvous
        master, port = rendezvous.master_address, self._settings.master_port
        demanded = rendezvous.takes_port and port not in (None, rendezvous.store_port)
        # One host needs no port, but one that the user chose for torchrun is checked all the same.
        if self._rank != 0 or not (several_hosts or (demanded and master)):
            return None
        port = port if rendezvous.takes_port else None
        port = port or (launchers.DEFAULT_MASTER_PORT if master else 0)
        self._listener = self._cleanup.enter_context(between_hosts.listen(chosen, port, demanded))
        # The name that the user gave tells which network is meant.
        meant = interfaces.resolve(rendezvous.given_host) if rendezvous.given_host else ()
        addresses = [chosen] if chosen else [master, *interfaces.outside_addresses(meant)]
        return {"addresses": list(filter(None, addresses)), "port": self._listener.getsockname()[1]}
