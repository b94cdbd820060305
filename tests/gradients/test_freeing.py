"""What a program drops is freed at once. Python's collector may not come by for hours."""

import contextlib
import gc
import weakref
from pathlib import Path

import pytest
import torch

import perseus.torch.horovod as hvd
from support.jobs import TWO_RANKS
from support.training import OneOfTheRanks, loss_of, network, sgd, train

KINDS = {
    "default": ({}, {}),
    "Sum": ({}, {"op": hvd.Sum}),
    "Adasum": ({}, {"op": hvd.Adasum}),
    "checks": ({"PERSEUS_ALLREDUCE_NANCHECK": "1", "PERSEUS_PERF_CHECK_N_STEPS": "2"}, {}),
    "scale": ({"PERSEUS_ALLREDUCE_GRADIENT_SCALE": "auto", "PERSEUS_ALLREDUCE_DTYPE": "0"}, {}),
    "accumulation": ({"PERSEUS_ACCUMULATE_N_STEPS": "4"}, {}),
    "downsampling": ({"PERSEUS_DOWNSAMPLE_N_ELEMENTS": "2"}, {}),
    "PowerSGD": ({"AIAK_POWERSGD_COMPRESSION": "1", "AIAK_START_COMPRESS_ITER": "0"}, {}),
    "replay": ({"PERSEUS_OFFLINE_NEG": "1"}, {}),
}


@contextlib.contextmanager
def no_collections():
    sgd(network()).step()  # torch's first optimizer imports modules that keep its callers' frames
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def trained(**options):
    """With a backward pass that no step has followed."""
    model = network()
    optimizer = hvd.DistributedOptimizer(sgd(model), model.named_parameters(), **options)
    hvd.broadcast_optimizer_state(optimizer, 0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    train(OneOfTheRanks(), model, optimizer, range(6))
    scheduler.step()
    optimizer.zero_grad()
    OneOfTheRanks().mean(loss_of(model, 6)).backward()
    return model, optimizer


@pytest.mark.parametrize(("variables", "options"), KINDS.values(), ids=KINDS)
def test_a_dropped_model_and_optimizer(pools, variables, options):
    def drop():
        with no_collections():
            model, optimizer = trained(**options)
            tensors = [weakref.ref(t) for each in model.parameters() for t in (each, each.grad)]
            del model, optimizer
            return sum(tensor() is not None for tensor in tensors)

    assert pools[TWO_RANKS].configure(**variables).run(drop) == [0, 0]


def test_a_dropped_optimizer_does_not_keep_a_job_that_has_ended(pools):
    def restart():
        counts = []
        with no_collections():
            for _ in range(3):
                trained()
                hvd.shutdown()
                hvd.init()
                counts.append(Path("/proc/self/maps").read_text().count("memfd:perseus"))
        assert counts[-1] == counts[0]

    pools[TWO_RANKS].configure().run(restart)
