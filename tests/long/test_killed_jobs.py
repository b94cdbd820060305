"""Whole jobs that are killed at seeded moments, and resume from their checkpoints."""

import itertools
import os
import random

import pytest

from support.surviving import KINDS_TO_KILL, kill_and_resume

KILLS = int(os.environ.get("PERSEUS_TEST_SEEDS", "100"))
KILLS_OF_A_JOB = 5


@pytest.mark.timeout(3600)
def test_kills_of_the_whole_job(tmp_path):
    seeds = range(KILLS // KILLS_OF_A_JOB)
    hits = 0
    for seed, kind in zip(seeds, itertools.cycle(KINDS_TO_KILL)):
        (tmp_path / str(seed)).mkdir()
        hits += kill_and_resume(tmp_path / str(seed), kind, random.Random(seed), KILLS_OF_A_JOB)
    print(f"\n{len(seeds) * KILLS_OF_A_JOB} kills, {hits} of them during a write")
    assert hits
