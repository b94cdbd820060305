import numpy as np
import pytest
import torch

import perseus.torch.horovod as hvd
from support.pool import on_every_rank
from support.reference import (
    ALL_TYPES,
    LAYOUT_SHAPE,
    LAYOUTS,
    all_values,
    assert_rounded,
    bits,
    values,
)


@on_every_rank
def test_ragged_allgather_of_every_type():
    for dtype in ALL_TYPES:
        parts = [values(rank, ((rank + 2) % 3, 5), dtype) for rank in range(hvd.size())]
        result = hvd.allgather(parts[hvd.rank()])
        assert (result.dtype, result.shape) == (dtype, (sum(map(len, parts)), 5))
        assert bits(result) == b"".join(map(bits, parts))


@on_every_rank
def test_allgather_of_very_different_lengths():
    parts = [values(rank, (1_200_007 if rank % 2 else 3,)) for rank in range(hvd.size())]
    assert torch.equal(hvd.synchronize(hvd.allgather_async(parts[hvd.rank()])), torch.cat(parts))


@on_every_rank
def test_allgather_of_scalars_and_of_nothing():
    assert hvd.allgather(torch.tensor(hvd.rank())).tolist() == list(range(hvd.size()))
    assert hvd.allgather(torch.empty(0, 3)).shape == (0, 3)
    assert hvd.allgather(torch.empty(2, 0)).shape == (2 * hvd.size(), 0)


@on_every_rank
def test_allgather_can_stack():
    for shape in [(), (0,), (2, 3)]:
        result = hvd.allgather(values(hvd.rank(), shape), stack=True)
        assert_rounded(result, all_values(hvd.size(), shape))


@on_every_rank
def test_allgather_gradient_is_the_mean_of_this_ranks_rows():
    own = torch.ones(hvd.rank() + 1, 2, requires_grad=True)
    gathered = hvd.allgather(own)
    (gathered * values(hvd.rank(), gathered.shape)).sum().backward()
    first = sum(range(hvd.rank() + 1))
    assert_rounded(own.grad, all_values(hvd.size(), gathered.shape).mean(0)[first:][: len(own)])


@on_every_rank
def test_broadcast_of_every_type_from_every_root():
    for index, dtype in enumerate(ALL_TYPES):
        root = index % hvd.size()
        for shape in [(), (0, 2), (3, 11)]:
            own, expected = values(hvd.rank(), shape, dtype), values(root, shape, dtype)
            result = hvd.broadcast(own, root)
            assert (result.dtype, result.shape, bits(result)) == (dtype, shape, bits(expected))
            assert bits(own) == bits(values(hvd.rank(), shape, dtype))
            assert hvd.broadcast_(own, root) is own
            assert bits(own) == bits(expected)


@on_every_rank
def test_large_broadcast():
    root, shape = hvd.size() - 1, (2_500_003,)
    handle = hvd.broadcast_async_(values(hvd.rank(), shape), root)
    assert torch.equal(hvd.synchronize(handle), values(root, shape))


@pytest.mark.parametrize("layout", LAYOUTS)
@on_every_rank
def test_layouts_may_differ_among_ranks(layout):
    everyone = all_values(hvd.size(), LAYOUT_SHAPE)
    for root in (0, hvd.size() - 1):
        own = values(hvd.rank(), LAYOUT_SHAPE)
        own = LAYOUTS[layout](own) if hvd.rank() % 2 == 0 else own
        assert_rounded(hvd.allgather(own), np.concatenate(everyone))
        assert_rounded(hvd.synchronize(hvd.broadcast_async(own, root)), everyone[root])
        hvd.broadcast_(own, root)
        assert_rounded(own, everyone[root])


@on_every_rank
def test_broadcast_gradient_goes_to_the_root():
    own = torch.ones(3, requires_grad=True)
    (hvd.broadcast(own, 0) * values(hvd.rank(), (3,))).sum().backward()
    assert_rounded(own.grad, all_values(hvd.size(), (3,)).mean(0) * (hvd.rank() == 0))
