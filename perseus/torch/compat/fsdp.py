"""Where FSDP sums gradients, and which tensors its flat buffer holds at that moment."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

from perseus import _after_import

# For each rank of the group that shards, the lengths of the tensors' parts in its shard.
Lengths = list[list[int]]
_Around = Callable[[Lengths, int], contextlib.AbstractContextManager[None]]

_FIRST = "torch.distributed.fsdp._runtime_utils"
_SECOND = "torch.distributed.fsdp._fully_shard._fsdp_param_group"


def is_sharded(module: Any) -> bool:
    names = {each.__name__ for each in type(module).__mro__}
    return not names.isdisjoint(("FullyShardedDataParallel", "FSDPModule"))


def patch(around: _Around) -> None:
    """`around(lengths, own index)` is around each reduction. It does not import FSDP."""

    def wrap(module: str, name: str, describe: Callable[..., tuple[Lengths, int]]) -> None:
        original = getattr(sys.modules[module], name)

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            with around(*describe(*args)):
                return original(*args, **kwargs)

        setattr(sys.modules[module], name, wrapped)

    _after_import.call(_FIRST, lambda: wrap(_FIRST, "_reduce_grad", _of_flat_parameter))
    _after_import.call(_FIRST, lambda: wrap(_FIRST, "_reduce_grad_no_shard", _of_unsharded))
    _after_import.call(_SECOND, lambda: wrap(_SECOND, "foreach_reduce", _of_parameters))


def _of_parameters(parameters: Any, grads: Any, group: Any, *_: Any) -> tuple[Lengths, int]:
    """Each rank has an equal part of every tensor."""
    lengths = [each.padded_sharded_param_size.numel() for each in parameters]
    return ([lengths] * group.size(), group.rank()) if group else ([lengths], 0)


def _of_unsharded(state: Any, handle: Any) -> tuple[Lengths, int]:
    return [list(handle.flat_param._numels_with_padding)], 0


def _of_flat_parameter(state: Any, handle: Any) -> tuple[Lengths, int]:
    """The tensors lie end to end, and that is cut into equal shards."""
    numels, ranks = list(handle.flat_param._numels_with_padding), state.world_size
    each = -(-sum(numels) // ranks)
    lengths: Lengths = [[] for _ in range(ranks)]
    at = 0
    for count in (*numels, each * ranks - sum(numels)):
        while count:
            part = min(count, each - at % each)
            lengths[at // each].append(part)
            at, count = at + part, count - part
    return lengths, state.rank
