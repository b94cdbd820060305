"""Thousands of drawn training loops: PERSEUS_TEST_SEEDS of them, from PERSEUS_TEST_FIRST_SEED."""

import os

import pytest

from support.loops.judge import judge_all

FIRST = int(os.environ.get("PERSEUS_TEST_FIRST_SEED", "0"))
COUNT = int(os.environ.get("PERSEUS_TEST_SEEDS", "5000"))


@pytest.mark.timeout(900 + COUNT)
def test_many_loops(pools):
    counts, reports = judge_all(pools, range(FIRST, FIRST + COUNT))
    summary = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
    print("", *reports, f"{COUNT} programs from seed {FIRST}: {summary}", sep="\n\n")
    assert counts["right"] + counts["refused"] == COUNT, summary
