"""The handshake in a store that outlives its ranks, which are threads here."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from perseus.errors import StartError
from perseus.rendezvous import polling
from support.processes import wait_until


class Rank:
    """It can be killed: its next use of the store then ends it."""

    def __init__(self, threads, values, rank, seconds=5):
        self._values, self.reads, self.is_killed = values, 0, False
        rendezvous = polling.PollingRendezvous(self, rank, 4, None)
        rendezvous.start_seconds = seconds
        self.outcome = threads.submit(rendezvous.everyone, lambda: id(self))

    def put(self, key, value):
        self.get(key)
        self._values[key] = value

    def get(self, key):
        if self.is_killed:
            raise SystemExit
        self.reads += 1
        return self._values.get(key)


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setattr(polling, "_LONGEST_PAUSE", 0.001)
    values = {}
    with ThreadPoolExecutor(8) as threads:
        yield lambda *arguments: Rank(threads, values, *arguments)


def assert_one_job(ranks):
    assert [each.outcome.result() for each in ranks] == [list(map(id, ranks))] * 4


@pytest.mark.parametrize(("failed", "restarted"), list(itertools.permutations(range(4), 2)))
def test_a_node_restarts_while_the_other_waits(start, failed, restarted):
    """As with torchrun's static rendezvous, when a rank has failed before init()."""
    assert_one_job([start(rank) for rank in range(4)])
    ranks = {rank: start(rank) for rank in range(4) if rank != failed}
    assert wait_until(lambda: all(each.reads > 20 for each in ranks.values()), 5)
    ranks[restarted].is_killed = True
    ranks[failed] = start(failed)
    assert wait_until(lambda: ranks[failed].reads > 20, 5)
    ranks[restarted] = start(restarted)
    assert_one_job([ranks[rank] for rank in range(4)])


@pytest.mark.parametrize("absent", [0, 1, 3])
def test_all_name_the_rank_that_does_not_come(start, monkeypatch, caplog, absent):
    assert_one_job([start(rank) for rank in range(4)])
    monkeypatch.setattr(polling, "SECONDS_BEFORE_A_NOTICE", 0.2)
    for each in [start(rank, 0.3) for rank in range(4) if rank != absent]:
        with pytest.raises(StartError, match=rf"^rank {absent} did not call init\(\)"):
            each.outcome.result()
    assert caplog.messages == [f"perseus: init() is waiting for rank {absent}"]
