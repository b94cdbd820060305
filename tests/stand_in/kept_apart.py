"""What the tests share that keep host and device memory apart."""

import torch

import perseus.torch.horovod as hvd
from perseus.torch import cuda
from perseus.torch.optim import LAMB, ShardedOptimizer
from support import devices, gpu
from support.groups import EXACT, run_in_group
from support.jobs import TWO_RANKS

STEADY = {**EXACT, "HOROVOD_AUTOTUNE": "0"}
WIDE = 260  # a weight is then large enough to be scattered


def runner(pools):
    """Runs a function on two ranks, with host and device memory kept apart."""

    def run(function, *args, backend=None, **variables):
        def checked():
            with devices.kept_apart():
                return function(*args)

        variables = {**STEADY, **variables}
        job = pools[TWO_RANKS].configure(**variables, **gpu.variables(seed=31))
        return run_in_group(job, backend, checked, **variables) if backend else job.run(checked)

    return run


def on_host(*shape):
    return torch.ones(shape, device="cpu")


def is_on_gpu(tensor):
    return cuda.device_of(tensor) is not None


def adam(model, **options):
    return torch.optim.Adam(model.parameters(), eps=1e-3, **options)


def lamb(model):
    return LAMB(model.parameters(), eps=1e-3, max_grad_norm=0.01)


def distributed(optimizer, model, **options):
    return hvd.DistributedOptimizer(optimizer, model.named_parameters(), **options)


def sharded(optimizer, model):
    return ShardedOptimizer(optimizer, model.named_parameters())


SETTINGS = {
    "plain": {},
    "NaN check": {"PERSEUS_ALLREDUCE_NANCHECK": "1"},
    "fused": {"AIAK_FUSED_OPTIMIZER": "1"},
    "replica check": {"PERSEUS_REPLICA_CHECK": "raise", "PERSEUS_REPLICA_CHECK_N_STEPS": "1"},
}


POWER_SGD = {"AIAK_POWERSGD_COMPRESSION": "1", "AIAK_START_COMPRESS_ITER": "1"}
INEXACT = {
    "accumulation": {"PERSEUS_ACCUMULATE_N_STEPS": "3"},
    "downsampling": {"PERSEUS_DOWNSAMPLE_N_ELEMENTS": "2"},
    "PowerSGD": POWER_SGD,
    "batched PowerSGD": {**POWER_SGD, "AIAK_POWERSGD_COMPRESSION": "2"},
    "automatic scale": {"PERSEUS_ALLREDUCE_DTYPE": "0", "PERSEUS_ALLREDUCE_GRADIENT_SCALE": "auto"},
}


class Halving:
    compress = staticmethod(lambda tensor: (tensor / 2, None))
    decompress = staticmethod(lambda tensor, _: tensor * 2)


BACKENDS = ["gloo", "perseus"]
