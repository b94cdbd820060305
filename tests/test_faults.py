"""Whole jobs that meet a fault: every survivor and the launcher name the culprit, and all ends."""

import pytest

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
