"""A collective fails after the host has run past it."""

import contextlib
import io
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import perseus.torch.horovod as hvd
from perseus.runtime import current
from support import gpu
from support.jobs import TWO_RANKS
from support.training import OneOfTheRanks, network, sgd, train

pytestmark = pytest.mark.gpu


@pytest.fixture
def job(pools):
    pools[TWO_RANKS].forget_job()
    job = pools[TWO_RANKS].configure(HOROVOD_AUTOTUNE="0", **gpu.variables())
    job.forget_job()
    return job


def raises():
    return pytest.raises(hvd.HorovodInternalError, match=r"rank 1 .*failed: NCCL error")


def run_past_a_failure(then):
    """Rank 1's last step fails on the GPU, after both hosts have gone on."""
    model = network()
    optimizer = OneOfTheRanks().wrap(sgd(model), model)
    state = hvd.elastic.TorchState(model, optimizer, step=0)
    train(OneOfTheRanks(), model, optimizer)
    state.commit()
    committed = [each.detach().clone() for each in model.parameters()]
    with raises() as caught:
        try:
            with gpu.held():
                gpu.set_stand_in(timed=1, fail_collective=hvd.rank())
                train(OneOfTheRanks(), model, optimizer, [4])
                hvd.barrier()
            then(state)
        finally:
            hvd.shutdown()
    state.restore()
    assert all(map(torch.equal, model.parameters(), committed))
    assert type(caught.value) is hvd.HorovodInternalError
    return [entry.name for entry in caught.traceback]


def stay_elsewhere(_=None):
    """As in `loss.item()` or `torch.save`."""
    for _ in range(2000):
        time.sleep(0.01)


def commit(state):
    state.commit()


def shut_down(_):
    hvd.shutdown()


@pytest.mark.parametrize("then", [stay_elsewhere, commit, shut_down])
def test_it_is_raised_before_anything_is_saved(job, then):
    for functions in job.run(run_past_a_failure, then):
        assert "close" not in functions or then is shut_down


@pytest.mark.oldest
def test_it_is_raised_in_the_thread_that_trains(job):
    def work():
        with ThreadPoolExecutor() as pool:
            future = pool.submit(run_past_a_failure, stay_elsewhere)
            while not future.done():
                time.sleep(0.01)
        return future.result()

    assert all("close" not in functions for functions in job.run(work))


class Slow:
    """Its methods outlast the alarm's first try, in frames of their own."""

    def __init__(self):
        self.lock, self.fault = threading.Lock(), current.job().engine.fault

    def __float__(self):
        while not self.fault():
            time.sleep(0.01)
        time.sleep(0.1)
        return 1.0

    def __enter__(self):
        self.lock.acquire()
        while not self.fault():
            time.sleep(0.01)
        time.sleep(0.1)

    def __exit__(self, *_):
        self.lock.release()


def test_logging_does_not_swallow_it(job):
    def log(_):
        logger = logging.Logger("training")
        logger.addHandler(logging.StreamHandler(io.StringIO()))
        logger.warning("loss %f", Slow())
        stay_elsewhere()

    assert all("close" not in functions for functions in job.run(run_past_a_failure, log))


def test_it_leaves_no_lock_held(job):
    def work():
        def hold(_):
            with manager:
                stay_elsewhere()

        manager = Slow()
        run_past_a_failure(hold)
        return manager.lock.locked()

    assert job.run(work) == [False, False]


def test_shutdown_raises_what_the_program_has_swallowed(job):
    def swallow(_):
        with contextlib.suppress(Exception):
            stay_elsewhere()

    assert any("close" in functions for functions in job.run(run_past_a_failure, swallow))
