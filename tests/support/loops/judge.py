"""Runs programs on pools of ranks, and tells the right ones from the refused and the wrong."""

import collections
import copy

import numpy as np
import pytest

from support.jobs import THREE_RANKS, TWO_RANKS
from support.loops import on_ranks, one_process
from support.loops.draw import JOBS, draw
from support.loops.program import ZEROING, Pass

_SECONDS_FOR_A_PROGRAM = 30
# Each may cost a deadline and a new pool.
_MOST_BROKEN_JOBS = 20


def _run(pools, program):
    job = pools[TWO_RANKS if program.size == 2 else THREE_RANKS].configure(**program.variables)
    started = job.start(range(program.size), on_ranks.run, program)
    records = job.collect(started, _SECONDS_FOR_A_PROGRAM)
    return {rank: records[rank] for rank in program.members}


def _calm(program):
    """Only the passes that count, and an explicit `synchronize()` before any edit."""
    calm = copy.deepcopy(program)
    for step in calm.steps:
        step.reader, step.synchronizes = None, True
        step.collective_before_edit = step.collective_after_edit = False
        for actions in step.actions.values():
            last = max((i for i, action in enumerate(actions) if action in ZEROING), default=0)
            actions[:] = [action for action in actions[last:] if isinstance(action, Pass)]
    return calm


def _tolerance(program):
    if program.is_o2:
        return 4e-3
    if program.compression == "fp16":
        return 1e-3
    has_float32 = program.dtype == "float32" or any(s.change == "convert" for s in program.steps)
    return 2e-5 if has_float32 else 1e-9


def _faults(program, records, expected):
    tolerance = _tolerance(program)
    for index, step in enumerate(program.steps):
        present = {rank: records[rank] for rank in step.actions}
        refusals = {r: own.refusals[index] for r, own in present.items() if index in own.refusals}
        if refusals and not program.may_refuse(step):
            yield f"step {index} was refused with no cause: {refusals}"
        if refusals and not all("synchronize()" in refusals.get(rank, "") for rank in present):
            yield f"not all ranks refused step {index} and said what to call: {refusals}"
        if refusals and program.carries:
            return
        for name, weight in expected.weights[index].items():
            found = {rank: own.weights[index][name] for rank, own in present.items()}
            errors = {rank: float(np.abs(each - weight).max()) for rank, each in found.items()}
            if not all(error <= tolerance for error in errors.values()):
                yield f"after step {index}, {name} is off, by rank, by {errors}"
            if len({each.tobytes() for each in found.values()}) > 1:
                yield f"after step {index}, {name} differs among the ranks"
        for rank, own in present.items():
            read, average = own.reads.get(index), expected.reads.get(index)
            is_known = index in own.reads and average is not None and np.isfinite(average).all()
            if is_known and (read is None or not np.allclose(read, average, 0, 5 * tolerance)):
                yield f"in step {index}, rank {rank} read a gradient that is not the average"
            if index in own.scales and own.scales[index] != expected.scales[index]:
                yield f"after step {index}, the scale on rank {rank} is {own.scales[index]}"


def judge(pools, program):
    """Returns "right", "refused" or "wrong", and for the last what is wrong."""
    records = _run(pools, program)
    refused = {index for record in records.values() for index in record.refusals}
    if program.is_lossy:
        expected = _run(pools, _calm(program))[program.members[0]]
    else:
        expected = one_process.run(program, refused)
    fault = next(_faults(program, records, expected), None)
    return "wrong" if fault else "refused" if refused else "right", fault


def judge_all(pools, seeds, **variables):
    """Returns how many programs got each verdict, and a report for each wrong one."""
    counts, reports, broken_jobs = collections.Counter(right=0, refused=0, wrong=0), [], 0
    for seed in sorted(seeds, key=lambda seed: seed % len(JOBS)):
        if broken_jobs == _MOST_BROKEN_JOBS:
            counts["not run"] += 1
            continue
        program = draw(seed)
        program.variables = {**program.variables, **variables}
        try:
            verdict, fault = judge(pools, program)
        except pytest.fail.Exception as error:  # a rank has raised, hung or died
            verdict, fault = "wrong", str(error).partition("The ranks printed:")[0]
            broken_jobs += 1
        counts[verdict] += 1
        if fault:
            reports.append(f"{program}\n{fault}\n{_command(seed)}")
    return counts, reports


def _command(seed):
    return (
        f"Alone: PERSEUS_TEST_FIRST_SEED={seed} PERSEUS_TEST_SEEDS=1 "
        "scripts/test -s tests/long/test_many_loops.py"
    )
