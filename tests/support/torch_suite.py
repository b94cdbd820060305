"""torch_suite.py BACKEND RESULTS [PATTERN]: torch's own `distributed_test`, on forked ranks.

The file RESULTS gets each test's outcome as JSON: "passed", "skipped", or what went wrong.
"""

import importlib
import json
import multiprocessing
import os
import re
import sys
import time
import unittest
from pathlib import Path

import torch
import torch._dynamo
import torch.distributed as dist
from torch.testing._internal import common_distributed

RANKS = 4
SECONDS = 180
SKIP_CODES = {each.exit_code for each in common_distributed.TEST_SKIPS.values()}


class AlsoGloo(str):
    """Some tests compare the backend's name only once they run."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other in ("gloo", str(self))


def load(name):
    """The tests that run on a backend of this name: most choose by it when they are imported."""
    os.environ["BACKEND"] = name
    module = "torch.testing._internal.distributed.distributed_test"
    sys.modules.pop(module, None)
    suite = importlib.import_module(module)
    cases = type("Cases", (suite.TestDistBackend, suite.DistributedTest._DistTestBase), {})
    return {
        test: (suite, cases)
        for test in unittest.TestLoader().getTestCaseNames(cases)
        if not getattr(getattr(cases, test), "__unittest_skip__", False)
    }


def run(backend, test, suite, cases):
    common_distributed.initialize_temp_directories()
    os.environ["BACKEND"], suite.BACKEND = backend, AlsoGloo(backend)
    suite.INIT_METHOD = os.environ["INIT_METHOD"]
    store = os.path.join(os.environ["TEMP_DIR"], "store")
    forking = multiprocessing.get_context("fork")
    pipes = [forking.Pipe() for _ in range(RANKS)]
    ranks = [
        forking.Process(target=cases._run, args=(rank, test, store, pipes[rank][1]))
        for rank in range(RANKS)
    ]
    for rank in ranks:
        rank.start()
    deadline = time.monotonic() + SECONDS
    for rank in ranks:
        rank.join(max(deadline - time.monotonic(), 0))
    codes = [rank.exitcode for rank in ranks]
    for rank in ranks:
        rank.kill()
    common_distributed.cleanup_temp_dir()
    if errors := [pipe.recv() for pipe, _ in pipes if pipe.poll()]:
        return errors[0]
    if SKIP_CODES.intersection(codes):
        return "skipped"
    return "passed" if codes == [0] * RANKS else f"the ranks' exit codes are {codes}"


def main(backend, results, pattern=""):
    torch.set_num_threads(1)
    os.environ.update(WORLD_SIZE=str(RANKS), GLOO_SOCKET_IFNAME="lo", INIT_METHOD="file://")
    start = dist.init_process_group
    dist.init_process_group = lambda *, backend, **named: start(backend=str(backend), **named)
    common_distributed.skip_if_small_worldsize = lambda test: test  # which asks for 8 ranks
    if backend == "perseus":
        importlib.import_module("perseus")
        importlib.import_module("perseus.torch.ddp.backend.group")
    tests = {**load("mpi"), **load("gloo")}
    outcomes = {}
    for test in filter(re.compile(pattern).search, sorted(tests)):
        outcomes[test] = run(backend, test, *tests[test])
        Path(results).write_text(json.dumps(outcomes, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
