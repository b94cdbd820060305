"""Kernels with pages of 16 or 64 KiB, as on NVIDIA Grace. support/large_pages.c pretends them."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import perseus.torch.horovod as hvd
from support import launchers
from support.pool import Pool
from support.processes import TESTS

# With 5 lanes, a slot between hosts is no multiple of a large page.
VARIABLES = {
    "PERSEUS_ALLREDUCE_STREAMS": "5",
    "PERSEUS_ALLREDUCE_DTYPE": "1",
    "PERSEUS_OFFLINE_NEG": "1",
    "HOROVOD_DYNAMIC_PROCESS_SETS": "1",
}


@pytest.fixture(scope="module")
def with_pages(tmp_path_factory):
    library = tmp_path_factory.mktemp("pages") / "large_pages.so"
    source = TESTS / "support/large_pages.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)

    def change(page, command):
        """A warm process has loaded its libraries already."""
        if page is None:
            return command
        at = command.index("support.worker") - 2
        shim = ["env", f"LD_PRELOAD={library}", f"TEST_PAGE_BYTES={page}", sys.executable]
        return [*command[:at], *shim, *command[at + 1 :]]

    return change


def check_sum(process_set):
    ranks, values = process_set.ranks, torch.arange(1_500_000.0) % 1000
    if hvd.rank() in ranks:
        total = hvd.allreduce(values + hvd.rank(), op=hvd.Sum, process_set=process_set)
        assert torch.equal(total, len(ranks) * values + sum(ranks))


def work():
    """Returns where the rank's shared memory is mapped."""
    sets = [hvd.add_process_set(ranks) for ranks in ([0, 1], [1, 2], [0, 2])]
    while sets:  # discarding one's memory must spare that of its neighbours
        for each in [hvd.global_process_set, *sets]:
            check_sum(each)
        hvd.remove_process_set(sets.pop(len(sets) // 2 - 1))
    weight = torch.zeros(700_000, requires_grad=True)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1.0))
    for _ in range(12):
        optimizer.zero_grad()
        (3 * hvd.rank() * weight).sum().backward()
        optimizer.step()
    assert weight.unique().tolist() == [-36]
    threads = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    assert "perseus-replay\n" in threads
    maps = Path("/proc/self/maps").read_text().splitlines()
    return [int(line.partition("-")[0], 16) for line in maps if "memfd:perseus" in line]


@pytest.mark.parametrize(
    ("hosts", "pages"),
    [
        ((0, 0, 1), (65536, None)),
        pytest.param((0, 0, 0), (65536,), marks=pytest.mark.slow),
        pytest.param((0, 1, 1), (65536, 16384), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_process_sets_and_replay(get_network, with_pages, hosts, pages):
    def launch(command):
        commands = launchers.by_hand_on_hosts(get_network(), hosts, command)
        return [with_pages(pages[host], each) for host, each in zip(hosts, commands)]

    job = Pool(len(hosts), launch)
    try:
        for host, starts in zip(hosts, job.configure(**VARIABLES).run(work)):
            assert starts and not any(start % (pages[host] or 1) for start in starts)
        assert "large pages: refused" not in job.hang_up().succeed()
    finally:
        job.kill()
