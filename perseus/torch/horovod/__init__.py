"""Horovod's PyTorch API: `import perseus.torch.horovod as hvd`."""

from perseus.errors import HorovodInternalError, MismatchError, NonFiniteGradientError
from perseus.torch.horovod.basics import (
    cross_rank,
    cross_size,
    global_process_set,
    init,
    is_initialized,
    local_rank,
    local_size,
    rank,
    shutdown,
    size,
)
from perseus.torch.horovod.capabilities import cuda_built, nccl_built
from perseus.torch.horovod.compression import Compression
from perseus.torch.horovod.functions import (
    allgather_object,
    broadcast_object,
    broadcast_optimizer_state,
    broadcast_parameters,
)
from perseus.torch.horovod.mpi_ops import (
    allgather,
    allgather_async,
    allreduce,
    allreduce_,
    allreduce_async,
    allreduce_async_,
    barrier,
    broadcast,
    broadcast_,
    broadcast_async,
    broadcast_async_,
    poll,
    synchronize,
)
from perseus.torch.horovod.optimizer import DistributedOptimizer
from perseus.torch.horovod.reduce_ops import Average, Max, Min, Product, Sum

__all__ = [
    "Average",
    "Compression",
    "DistributedOptimizer",
    "HorovodInternalError",
    "Max",
    "Min",
    "MismatchError",
    "NonFiniteGradientError",
    "Product",
    "Sum",
    "allgather",
    "allgather_async",
    "allgather_object",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "global_process_set",
    "init",
    "is_initialized",
    "local_rank",
    "local_size",
    "nccl_built",
    "poll",
    "rank",
    "shutdown",
    "size",
    "synchronize",
]
