"""Training loops drawn from seeds, against one process. tests/long has many more of them."""

import pytest

from support.loops.draw import JOBS
from support.loops.judge import judge_all

PROGRAMS_FOR_A_JOB = 40


@pytest.mark.parametrize("job_index", range(len(JOBS)))
def test_drawn_loops(pools, job_index):
    seeds = range(job_index, PROGRAMS_FOR_A_JOB * len(JOBS), len(JOBS))
    counts, reports = judge_all(pools, seeds)
    if reports:
        pytest.fail("\n\n".join([str(dict(counts)), *reports[:3]]), pytrace=False)
    assert counts["right"] > counts["refused"]
