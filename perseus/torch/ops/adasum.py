"""What an allreduce with Adasum comes to, on the host and on a GPU."""

from __future__ import annotations

import dataclasses

from perseus._core import Adasum
from perseus.runtime import current
from perseus.runtime.communicators import Communicator
from perseus.torch.ops import capabilities
from perseus.torch.ops.options import ReduceOptions


def options(prescale: float, postscale: float, comm: Communicator) -> ReduceOptions:
    """Horovod with NCCL averages inside a host, and scripts scale their learning rate for that."""
    plain = ReduceOptions(prescale=prescale, postscale=postscale)
    on_host = on_gpu = dataclasses.replace(plain, adasum=Adasum.OF_RANKS)
    if capabilities.nccl_built():
        if current.job().placement.count_hosts(comm.ranks) == 1:
            on_gpu = dataclasses.replace(plain, average=True)
        else:
            on_gpu = dataclasses.replace(plain, adasum=Adasum.OF_HOSTS)
    return dataclasses.replace(on_host, on_gpu=on_gpu)
