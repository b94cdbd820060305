"""Training loops drawn from seeds, against one process. tests/long has many more of them."""

import pytest

from support import gpu
from support.loops.draw import JOBS
from support.loops.judge import judge_all

PROGRAMS_FOR_A_JOB = 40


@pytest.mark.parametrize("job_index", range(len(JOBS)))
def test_drawn_loops(pools, job_index):
    require_right(pools, range(job_index, PROGRAMS_FOR_A_JOB * len(JOBS), len(JOBS)))


@pytest.mark.skipif(gpu.IS_REAL, reason="the loops keep their records in host memory")
def test_drawn_loops_on_a_GPU(pools):
    require_right(pools, range(1000, 1000 + 4 * len(JOBS)), **gpu.variables(lazy=1))


def require_right(pools, seeds, **variables):
    counts, reports = judge_all(pools, seeds, **variables)
    if reports:
        pytest.fail("\n\n".join([str(dict(counts)), *reports[:3]]), pytrace=False)
    assert counts["right"] > counts["refused"]
