"""How a bucket is reduced. Of the algorithms that accept a gradient, the last here gets it."""

from perseus.torch.algorithms import (
    allreduce,
    downsampling,
    group_allreduce,
    power_sgd,
    reduce_scatter,
    unfused,
)
from perseus.torch.reducer.algorithm import register

register(allreduce.Allreduce)
register(downsampling.Downsampling)
register(downsampling.Whole)
register(power_sgd.PowerSgd)
register(reduce_scatter.ReduceScatter)
register(unfused.Compressed)
register(unfused.Sparse)
register(group_allreduce.GroupAllreduce)
