"""Whole jobs that meet a fault: every survivor and the launcher name the culprit, and all ends."""

import pytest

from perseus.launch.outcome import End, Outcome
from perseus.rendezvous.kv_store import KeyValueStore
from support import faults
from support.faults import Case

CASES = [
    Case("perseusrun", "raise", 2),
    Case("perseusrun", "exit 0", 0),
    Case("perseusrun", "freeze", 1),
    Case("perseusrun, ssh", "kill", 3),
    Case("perseusrun, ssh", "exit 3", 2),
    Case("perseusrun, ssh", "cut off", 2),
    Case("perseusrun --mpi", "raise", 1),
    Case("perseusrun --mpi, ssh", "kill", 2),
    Case("perseusrun --mpi, ssh", "freeze", 3),
    Case("mpirun", "exit 3", 1),
    Case("srun", "vanish", 0),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_fault(case, cluster, tmp_path):
    faults.run(case, cluster, tmp_path)


def test_the_code_is_not_that_of_a_rank_which_mpirun_stopped_after_an_abort():
    store = KeyValueStore()
    store.folders["blame"].append(("0", b"rank 1 on host a failed: out of memory"))
    outcome = Outcome(2, store)
    for rank in range(2):
        outcome.note(rank, End(-9, was_stopped=True), "a")
    error = outcome.error(lambda _: "a", lambda _: [])
    assert "rank 1 on host a failed: out of memory" in str(error) and error.exit_code == 1
