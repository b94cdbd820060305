"""The host runs ahead, so the cost of a collective is the time for which the stream waits."""

import time

import pytest
import torch

import perseus
import perseus.torch.horovod as hvd
from perseus.runtime import current
from support import gpu
from support.jobs import TWO_RANKS

pytestmark = pytest.mark.gpu

SECONDS = 0.5  # that a collective takes


def measure(is_hidden):
    tensor = torch.ones(1000)
    hvd.allreduce(tensor)
    with gpu.moving_no_data(current.job().engine):
        gpu.set_stand_in(link_latency_ns=int(SECONDS * 1e9))
        hvd.barrier()
        before = perseus.stats()
        handle = hvd.allreduce_async(tensor)
        while is_hidden and not hvd.poll(handle):
            time.sleep(0.01)
        hvd.synchronize(handle)
        while perseus.stats().bytes_reduced == before.bytes_reduced:
            time.sleep(0.01)
        after = perseus.stats()
        gpu.set_stand_in(link_latency_ns=0)
    communicating = after.seconds_communicating - before.seconds_communicating
    return communicating, after.seconds_exposed - before.seconds_exposed


def test_only_a_collective_that_the_stream_waits_for_is_exposed(pools):
    job = pools[TWO_RANKS].configure(**gpu.variables())
    for communicating, exposed in job.run(measure, is_hidden=False):
        assert min(communicating, exposed) > SECONDS / 2
    for communicating, exposed in job.run(measure, is_hidden=True):
        assert communicating > SECONDS / 2 and exposed == 0
