"""Ranks that are launched once and run many tests."""

import contextlib
import functools
import inspect
import json
import os
import re
import signal
import socket
import sys
import tempfile
import time
import uuid
from multiprocessing.connection import Connection, wait

import cloudpickle
import pytest

from support import gpu, warm
from support.processes import TESTS, Processes, is_running, wait_until

_START_SECONDS = 120
# Once a rank has failed, the others may be waiting for it in vain.
_SECONDS_AFTER_A_FAILURE = 3


def _restart(variables):
    import perseus.torch.horovod as hvd

    hvd.shutdown()
    gpu.undo()
    wish = variables.get("TEST_GPU")
    if wish:
        gpu.pretend_hosts(wish)
    if hosts := variables.get("TEST_HOSTS"):
        gpu.group_ranks(json.loads(hosts))
    with environment(variables):
        hvd.init()
    if wish:
        gpu.use(wish, hvd.rank(), hvd.size())
    return hvd.rank()


def _print_on_both_streams(line):
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
        os.write(stream.fileno(), f"{line}\n".encode())


@contextlib.contextmanager
def environment(variables):
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update({name: before[name] for name in variables if name in before})


class Pool:
    """`launch` takes a worker's command, and returns the commands that start `size` of them."""

    def __init__(self, size, launch):
        self.size = size
        self.is_usable = True
        self._variables = None
        self._workers = []
        self._pids = {}
        with tempfile.TemporaryDirectory() as directory, socket.socket(socket.AF_UNIX) as listener:
            address = f"{directory}/pool"  # a path, which other network namespaces reach too
            listener.bind(address)
            listener.listen(size)
            commands = launch([warm.python(), "-m", "support.worker", address])
            self.processes = Processes(commands, PYTHONPATH=str(TESTS))
            self._admit_workers(listener)

    def _admit_workers(self, listener):
        deadline = time.monotonic() + _START_SECONDS
        while len(self._workers) < self.size:
            if wait([listener], 0.1):
                worker = Connection(listener.accept()[0].detach())
                self._workers.append(worker)
                self._pids[worker] = worker.recv()
            elif time.monotonic() > deadline or any(self.processes.codes):
                self._fail("the ranks did not start")

    def pid(self, rank):
        return self._pids[self._workers[rank]]

    def configure(self, **variables):
        """Has the ranks in a job with these variables. Returns the pool."""
        if "TEST_GPU" in variables:
            gpu.require()
        if variables != self._variables:
            ranks = self.run(_restart, variables)
            assert sorted(ranks) == list(range(self.size))
            self._workers = [self._workers[ranks.index(rank)] for rank in range(self.size)]
            self._variables = variables
        return self

    def printed(self):
        """All that the ranks have printed so far. A launcher may pass it on after they answer."""
        mark = f"mark {uuid.uuid4().hex}"
        self.run(_print_on_both_streams, mark)
        if not wait_until(lambda: self.processes.output.count(mark) == 2 * self.size, 30):
            self._fail("the launcher holds the ranks' output back")
        return re.sub(r".*mark [0-9a-f]{32}.*\n", "", self.processes.output)

    def printed_by(self, action, /, *args, **kwargs):
        before = len(self.printed())
        action(*args, **kwargs)
        return self.printed()[before:]

    def forget_job(self):
        """For a test that shuts the job down: the next `configure` starts another."""
        self._variables = None

    def run(self, function, /, *args, **kwargs):
        """Returns what the function returned on each rank."""
        return self.collect(self.start(range(self.size), function, *args, **kwargs))

    def start(self, ranks, function, /, *args, **kwargs):
        request = cloudpickle.dumps(functools.partial(function, *args, **kwargs))
        for rank in ranks:
            self._workers[rank].send_bytes(request)
        return ranks

    def collect(self, ranks, seconds=_START_SECONDS):
        waiting = {self._workers[rank]: rank for rank in ranks}
        results, failures = {}, []
        deadline = time.monotonic() + seconds
        while waiting and (ready := wait(list(waiting), deadline - time.monotonic())):
            for worker in ready:
                rank = waiting.pop(worker)
                try:
                    failure, results[rank] = cloudpickle.loads(worker.recv_bytes())
                except (EOFError, ConnectionError):
                    failure = "the process died"
                if failure:
                    failures.append(f"rank {rank}: {failure}")
                    deadline = min(deadline, time.monotonic() + _SECONDS_AFTER_A_FAILURE)
        failures += [f"rank {rank} did not finish" for rank in waiting.values()]
        if failures:
            self._fail("\n".join(failures))
        return [results[rank] for rank in ranks]

    def _fail(self, message):
        self.kill()
        pytest.fail(f"{message}\nThe ranks printed:\n{self.processes.output[-4000:]}", False)

    def kill(self):
        self.is_usable = False
        for worker, pid in self._pids.items():
            # An open connection shows that the id is still the worker's.
            if not worker.closed and is_running(pid):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            worker.close()
        self.processes.stop()

    def hang_up(self):
        """The workers exit as a script does. Returns their processes."""
        self.is_usable = False
        for worker in self._workers:
            worker.close()
        return self.processes


def on_every_rank(test):
    """Runs the body of a test on all ranks of the `job` fixture."""

    @functools.wraps(test)
    def run(job, **arguments):
        job.run(test, **arguments)

    job = inspect.Parameter("job", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    run.__signature__ = inspect.Signature([job, *inspect.signature(test).parameters.values()])
    return run
