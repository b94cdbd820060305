"""torch.distributed's collectives on the core. Each is one operation, so a rank that rejects its
arguments can tell the others in its place.

As with Gloo and NCCL, ranks must agree on the number of elements, and not on shapes.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from perseus import _core
from perseus._core import ReduceOp
from perseus.runtime.communicators import Communicator
from perseus.torch import cuda
from perseus.torch.ops import tensors
from perseus.torch.ops.handles import Handle
from perseus.torch.ops.options import AVERAGE, ReduceOptions, Reduction

Tensor = torch.Tensor
_Op: Any = dist.ReduceOp

_FORMULAS = {
    int(_Op.SUM): ReduceOptions(),
    int(_Op.AVG): AVERAGE,
    int(_Op.MIN): ReduceOptions(ReduceOp.MIN),
    int(_Op.MAX): ReduceOptions(ReduceOp.MAX),
    int(_Op.PRODUCT): ReduceOptions(ReduceOp.PRODUCT),
}
_BITWISE = {
    int(_Op.BAND): torch.bitwise_and,
    int(_Op.BOR): torch.bitwise_or,
    int(_Op.BXOR): torch.bitwise_xor,
}


def _number_of(op: Any) -> int:
    return int(getattr(op, "op", op))


@functools.lru_cache(maxsize=64)
def _as_on_nccl(options: ReduceOptions) -> ReduceOptions:
    """With its arithmetic, and on one stream, as programs that were written for it expect."""
    return dataclasses.replace(options, is_native=True, lanes=1)


def options_for(op: Any, data: Tensor) -> ReduceOptions:
    if _number_of(op) == int(_Op.PREMUL_SUM):
        options = ReduceOptions(prescale=float(op.__getstate__()[1]))
    else:
        options = _FORMULAS[_number_of(op)]
    return options if cuda.device_of(data) is None else _as_on_nccl(options)


def _reduction_of(op: Any, data: Tensor) -> Reduction:
    return options_for(op, data).for_type(data.dtype)


def is_sum(op: Any) -> bool:
    return _number_of(op) in (int(_Op.SUM), int(_Op.AVG), int(_Op.PREMUL_SUM))


def is_sparse_mean(op: Any) -> bool:
    if _number_of(op) not in (int(_Op.SUM), int(_Op.AVG)):
        raise ValueError("a sparse tensor can only be summed or averaged")
    return _number_of(op) == int(_Op.AVG)


def flat(tensor: Tensor) -> Tensor:
    """Its elements in row-major order: the tensor's own memory if they lie so."""
    tensors.require_dense(tensor)
    plain = tensor.detach()
    tensors.address_of(plain)
    return (plain if tensors.is_plain(plain) else tensors.plain_copy(plain)).view(-1)


def store(source: Tensor, targets: Sequence[Tensor]) -> None:
    """Hands the parts of a flat result to the tensors that are not that memory themselves."""
    for part, target in zip(source.split([each.numel() for each in targets]), targets):
        if part.data_ptr() != target.data_ptr():
            target.data.copy_(part.view(target.shape))
            cuda.note_use(target)
    cuda.note_use(source)


def _joined(parts: Sequence[Tensor], like: Tensor) -> Tensor:
    return flat(parts[0]) if len(parts) == 1 else torch.cat([like[:0], *map(flat, parts)])


def _room_for(outputs: Sequence[Tensor], like: Tensor) -> Tensor:
    """Flat memory for the outputs: their own if there is one that can take the result as it is."""
    for output in outputs:
        tensors.require_dense(output)
        if (output.dtype, output.device) != (like.dtype, like.device):
            raise ValueError(
                f"an output is {output.dtype} on {output.device}, but the input is {like.dtype} "
                f"on {like.device}"
            )
    if len(outputs) == 1 and tensors.is_plain(outputs[0]):
        return flat(outputs[0])
    return like.new_empty(sum(each.numel() for each in outputs))


def _handle(core: _core.Handle, result: Tensor, outputs: Sequence[Tensor]) -> Handle:
    if not outputs or (len(outputs) == 1 and result.data_ptr() == outputs[0].data_ptr()):
        return Handle(core, None)
    return Handle(core, None, functools.partial(store, result, outputs))


def _overlap(first: Tensor, second: Tensor) -> bool:
    start, other = first.data_ptr(), second.data_ptr()
    return start < other + second.nbytes and other < start + first.nbytes


def _require_one_each(parts: Sequence[Any], what: str, comm: Communicator) -> None:
    if len(parts) != comm.size:
        raise ValueError(f"there are {len(parts)} {what} for {comm.size} ranks")


def _require_count(found: int, expected: int, what: str) -> None:
    if found != expected:
        raise ValueError(f"{what} has {found} elements; it must have {expected}")


def require_member(rank: int, comm: Communicator) -> int:
    """Returns the rank's number in the job."""
    if not 0 <= rank < comm.size:
        raise ValueError(f"there is no rank {rank} in a group of {comm.size}")
    return comm.ranks[rank]


def _gather(
    source: Tensor, target: Tensor, room: Sequence[int], comm: Communicator, wait: bool
) -> Any:
    own_place = target.data_ptr() + sum(room[: comm.index]) * target.element_size()
    if source.data_ptr() != own_place and _overlap(source, target):
        source = source.clone()
    return comm.channel.allgather_into(
        tensors.type_name(source.dtype),
        source.element_size(),
        source.data_ptr(),
        len(source),
        target.data_ptr(),
        room,
        tensors.place_of(source),
        (source, target),
        wait,
    )


def _reduce(
    data: Tensor, op: Any, use: Callable[[Tensor], None] | None, comm: Communicator, wait: bool
) -> Handle:
    """It may overwrite `data`. With no `use` for the result, it does."""
    keep = use or functools.partial(store, targets=[data])
    if fold := _BITWISE.get(_number_of(op)):
        if data.is_floating_point() or data.is_complex():
            raise ValueError(f"bitwise reductions take integers, not {data.dtype}")
        rows = data.new_empty(comm.size, len(data))
        core = _gather(data, rows.view(-1), [len(data)] * comm.size, comm, wait)
        return Handle(core, None, lambda: keep(functools.reduce(fold, rows)))
    reduction = _reduction_of(op, data)
    working = data if reduction.dtype is data.dtype else data.to(reduction.dtype)
    address, count, place = working.data_ptr(), len(data) * reduction.parts, tensors.place_of(data)
    core = comm.channel.allreduce(
        reduction.core, "", data.shape, address, address, count, place, working, wait
    )
    if use is None and working is data:
        return Handle(core, None)
    return Handle(core, None, lambda: keep(working))


def barrier(comm: Communicator, wait: bool) -> Handle:
    return Handle(comm.channel.barrier("", wait), None)


def allreduce(tensor: Tensor, op: Any, comm: Communicator, wait: bool) -> Handle:
    data = flat(tensor)
    is_own = data.data_ptr() == tensor.data_ptr()
    return _reduce(data, op, None if is_own else lambda total: store(total, [tensor]), comm, wait)


def reduce(tensor: Tensor, root: int, op: Any, comm: Communicator, wait: bool) -> Handle:
    require_member(root, comm)
    if root == comm.index:
        return allreduce(tensor, op, comm, wait)
    return _reduce(flat(tensor).clone(), op, None, comm, wait)


def broadcast(tensor: Tensor, root: int, comm: Communicator, wait: bool) -> Handle:
    data, sender = flat(tensor), require_member(root, comm)
    type_name, place = tensors.type_name(data.dtype), tensors.place_of(data)
    core = comm.channel.broadcast(
        "", type_name, data.shape, data.data_ptr(), data.nbytes, sender, place, data, wait
    )
    return _handle(core, data, [] if root == comm.index else [tensor])


def allgather(outputs: Sequence[Tensor], tensor: Tensor, comm: Communicator, wait: bool) -> Handle:
    source = flat(tensor)
    _require_one_each(outputs, "outputs", comm)
    room = [each.numel() for each in outputs]
    _require_count(room[comm.index], len(source), "this rank's own output")
    target = _room_for(outputs, source)
    return _handle(_gather(source, target, room, comm, wait), target, outputs)


def allgather_single(output: Tensor, tensor: Tensor, comm: Communicator, wait: bool) -> Handle:
    source = flat(tensor)
    _require_count(output.numel(), comm.size * len(source), "the output")
    target = _room_for([output], source)
    return _handle(_gather(source, target, [len(source)] * comm.size, comm, wait), target, [output])


def reduce_scatter(
    output: Tensor, inputs: Sequence[Tensor], op: Any, comm: Communicator, wait: bool
) -> Handle:
    _require_one_each(inputs, "inputs", comm)
    counts = [each.numel() for each in inputs]
    _require_count(output.numel(), counts[comm.index], "the output")
    return _reduce_blocks(
        output, torch.cat([flat(each) for each in inputs]), counts, op, comm, wait
    )


def reduce_scatter_single(
    output: Tensor, tensor: Tensor, op: Any, comm: Communicator, wait: bool
) -> Handle:
    source = flat(tensor)
    _require_count(len(source), comm.size * output.numel(), "the input")
    return _reduce_blocks(output, source, [output.numel()] * comm.size, op, comm, wait)


def _reduce_blocks(
    output: Tensor, source: Tensor, counts: list[int], op: Any, comm: Communicator, wait: bool
) -> Handle:
    target = _room_for([output], source)
    reduction = None if _number_of(op) in _BITWISE else _reduction_of(op, source)
    if reduction is None or reduction.dtype is not source.dtype:

        def keep_own(total: Tensor) -> None:
            store(total.split(counts)[comm.index], [output])

        return _reduce(source.clone(), op, keep_own, comm, wait)
    if _overlap(source, target):
        target = torch.empty_like(target)
    core = start_reduce_scatter(reduction, source, target, counts, comm, wait)
    return _handle(core, target, [output])


def start_reduce_scatter(
    reduction: Reduction,
    source: Tensor,
    target: Tensor,
    counts: list[int],
    comm: Communicator,
    wait: bool,
    first_noise: int = 0,
) -> _core.Handle:
    return comm.channel.reducescatter(
        reduction.core,
        "",
        source.shape,
        source.data_ptr(),
        target.data_ptr(),
        [count * reduction.parts for count in counts],
        comm.index,
        first_noise,
        tensors.place_of(source),
        (source, target),
        wait,
        (),
    )


def _exchange(
    outputs: Sequence[Tensor],
    room: Sequence[int],
    source: Tensor,
    splits: Sequence[int],
    comm: Communicator,
    wait: bool,
) -> Handle:
    target = _room_for(outputs, source)
    _require_count(room[comm.index], splits[comm.index], "the place for this rank's own part")
    if _overlap(source, target):
        source = source.clone()
    core = comm.channel.alltoall_into(
        tensors.type_name(source.dtype),
        source.element_size(),
        source.data_ptr(),
        splits,
        target.data_ptr(),
        room,
        tensors.place_of(source),
        (source, target),
        wait,
    )
    return _handle(core, target, outputs)


def _element_counts(
    tensor: Tensor, rows: Sequence[int], what: str, comm: Communicator
) -> list[int]:
    total = tensor.shape[0] if tensor.dim() else 1
    if not rows and total % comm.size:
        raise ValueError(f"the {what}'s {total} rows do not divide among {comm.size} ranks")
    rows = list(rows) or [total // comm.size] * comm.size
    _require_one_each(rows, f"{what} split sizes", comm)
    if min(rows) < 0 or sum(rows) != total:
        raise ValueError(f"the {what} has {total} rows, but its split sizes are {rows}")
    return [int(count) * math.prod(tensor.shape[1:]) for count in rows]


def alltoall_single(
    output: Tensor,
    tensor: Tensor,
    output_rows: Sequence[int],
    input_rows: Sequence[int],
    comm: Communicator,
    wait: bool,
) -> Handle:
    room = _element_counts(output, output_rows, "output", comm)
    splits = _element_counts(tensor, input_rows, "input", comm)
    return _exchange([output], room, flat(tensor), splits, comm, wait)


def alltoall(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], comm: Communicator, wait: bool
) -> Handle:
    _require_one_each(outputs, "outputs", comm)
    _require_one_each(inputs, "inputs", comm)
    room, splits = ([each.numel() for each in parts] for parts in (outputs, inputs))
    return _exchange(outputs, room, _joined(inputs, flat(inputs[0])), splits, comm, wait)


def _only_for(root: int, tensor: Tensor, comm: Communicator) -> list[int]:
    require_member(root, comm)
    return [tensor.numel() * (rank == root) for rank in range(comm.size)]


def _counts_at(root: int, parts: Sequence[Tensor], what: str, comm: Communicator) -> list[int]:
    if root != comm.index:
        return [0] * comm.size
    _require_one_each(parts, what, comm)
    return [each.numel() for each in parts]


def gather(
    outputs: Sequence[Tensor], tensor: Tensor, root: int, comm: Communicator, wait: bool
) -> Handle:
    splits, room = _only_for(root, tensor, comm), _counts_at(root, outputs, "outputs", comm)
    return _exchange(outputs, room, flat(tensor), splits, comm, wait)


def gather_single(
    outputs: Sequence[Tensor], tensor: Tensor, root: int, comm: Communicator, wait: bool
) -> Handle:
    """The root has one output, and the others have none."""
    splits, count = _only_for(root, tensor, comm), tensor.numel() * (root == comm.index)
    _require_count(sum(each.numel() for each in outputs), comm.size * count, "the output")
    return _exchange(outputs, [count] * comm.size, flat(tensor), splits, comm, wait)


def scatter(
    output: Tensor, inputs: Sequence[Tensor], root: int, comm: Communicator, wait: bool
) -> Handle:
    room, splits = _only_for(root, output, comm), _counts_at(root, inputs, "inputs", comm)
    return _exchange([output], room, _joined(inputs, output.new_empty(0)), splits, comm, wait)
