"""The parts of the check that need a running job. All ranks run them, and get the same findings."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence

import torch

from perseus.check import links, probe, rank
from perseus.check.finding import Finding, problem
from perseus.check.slow_links import Figures, Link, Metric
from perseus.check.watchdog import Watchdog
from perseus.quoting import printable, shorten
from perseus.runtime import linking
from perseus.runtime.communicators import Communicator
from perseus.runtime.job import Job
from perseus.settings import Transport
from perseus.torch.ops import objects
from perseus.transport import interfaces
from perseus.transport.placement import count

# The second is just large enough for the path of large tensors, since a link may be slow.
_LENGTHS = (5, 20_011)
_TAG = 1  # a rank is in one pair at a time


def _host_names(job: Job) -> list[str]:
    """Containers may share a name."""
    leaders = [ranks[0] for ranks in job.placement.hosts]
    labels = {each: shorten(printable(job.host_labels[each]), 64) for each in leaders}
    uses = collections.Counter(labels.values())
    return [f"{name} (rank {each})" if uses[name] > 1 else name for each, name in labels.items()]


def self_test(job: Job, has_gpus: bool) -> Iterator[Finding]:
    placement, devices = job.placement, ["cpu"]
    if has_gpus:
        torch.cuda.set_device(placement.local_rank % torch.cuda.device_count())
        devices.append(f"cuda:{torch.cuda.current_device()}")
    own = [text for device in devices for text in rank.wrong_results(device, _LENGTHS)]
    for culprit, wrong in objects.allgather_object(own, "self-test", job.comms.world).items():
        if wrong:
            host = _host_names(job)[placement.host_of_rank[culprit]]
            yield problem("collectives", f"failed on rank {culprit} on host {host}: {wrong[0]}")
            return
    ranks, hosts = count(placement.size, "rank"), count(len(placement.hosts), "host")
    tensors = "host and CUDA tensors" if has_gpus else "host tensors"
    yield Finding("collectives", f"passed on {ranks} on {hosts}, with {tensors}")


def _transport(job: Job) -> Finding:
    transport = linking.choose_transport(job.settings, job.rendezvous)
    if transport is Transport.MPI:
        return Finding("transport", "mpi, which chooses its own route")
    names = ",".join(job.settings.interfaces) or interfaces.name_of(job.gpu.address)
    return Finding("transport", f"{transport.value}, through {names} on rank 0's host")


def link_test(job: Job, watchdog: Watchdog) -> Iterator[Finding]:
    names, me = _host_names(job), job.placement.rank
    leaders = [ranks[0] for ranks in job.placement.hosts]
    set_numbers = itertools.count(1)

    def measure_own(metric: Metric, link: Link, number: int) -> float:
        sender, receiver = link
        watchdog.begin(f"measuring the {metric.value} from {names[sender]} to {names[receiver]}")
        ranks = tuple(sorted(leaders[host] for host in link))
        job.comms.open(number, ranks, _TAG)
        pair = Communicator(ranks, ranks.index(me), job.comms.channel_of(number))
        is_bandwidth = metric is Metric.BANDWIDTH
        figure = probe.bandwidth(leaders[sender], pair) if is_bandwidth else probe.round_trip(pair)
        job.comms.release(number)
        return figure

    def measure(metric: Metric, at_once: Sequence[Link]) -> Figures:
        own = None
        for link, number in zip(at_once, set_numbers):
            if me in (leaders[host] for host in link):
                own = measure_own(metric, link, number)
        watchdog.begin("waiting for other ranks to measure their links")
        by_rank = objects.allgather_object(own, "figures", job.comms.world)
        return {link: by_rank[leaders[link[1]]] for link in at_once}

    if len(names) > 1:
        yield _transport(job)
    yield from links.findings(names, measure)
