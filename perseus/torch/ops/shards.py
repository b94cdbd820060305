"""A tensor's elements, in the order of its memory, shared out evenly among the ranks."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from perseus._core import Kind
from perseus.runtime.communicators import Communicator
from perseus.torch.ops import handles, tensors
from perseus.torch.ops.handles import Handle

# Smaller tensors are gathered together, through a copy.
_FEWEST_ELEMENTS_ALONE = 1 << 14


def has_no_gaps(tensor: torch.Tensor) -> bool:
    return (
        tensor.is_contiguous()
        or torch.empty_like(tensor, device="meta").stride() == tensor.stride()
    )


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """Of a tensor with no gaps."""
    return tensor.detach().as_strided((tensor.numel(),), (1,))


def lengths(count: int, size: int) -> list[int]:
    each, extra = divmod(count, size)
    return [each + (index < extra) for index in range(size)]


def of_rank(count: int, comm: Communicator) -> slice:
    each, extra = divmod(count, comm.size)
    start = comm.index * each + min(comm.index, extra)
    return slice(start, start + each + (comm.index < extra))


def own(tensor: torch.Tensor, comm: Communicator) -> torch.Tensor:
    """This rank's shard of a tensor with no gaps."""
    where = of_rank(tensor.numel(), comm)
    offset = tensor.storage_offset() + where.start
    return tensor.detach().as_strided((where.stop - where.start,), (1,), offset)


def gather(flats: Sequence[torch.Tensor], name: str, comm: Communicator) -> None:
    """All ranks call this. Each tensor, of which a rank has its own shard, becomes whole."""
    small: dict[tuple[torch.dtype, torch.device], list[torch.Tensor]] = {}
    for each in flats:
        if each.numel() < _FEWEST_ELEMENTS_ALONE:
            small.setdefault((each.dtype, each.device), []).append(each)

    def start(members: Communicator) -> list[Handle]:
        large = (each for each in flats if each.numel() >= _FEWEST_ELEMENTS_ALONE)
        return [
            *(_start(each, lengths(len(each), comm.size), members) for each in large),
            *(_start_together(group, members) for group in small.values()),
        ]

    if flats:
        handles.group(Kind.ALLGATHER, name, start, comm).result_in_stream()


def _start(
    whole: torch.Tensor,
    room: list[int],
    comm: Communicator,
    finish: functools.partial[None] | None = None,
) -> Handle:
    width, address = whole.element_size(), whole.data_ptr()
    start = address + sum(room[: comm.index]) * width
    type_name, place = tensors.type_name(whole.dtype), tensors.place_of(whole)
    core = comm.channel.allgather_into(
        type_name, width, start, room[comm.index], address, room, place, whole, False
    )
    return Handle(core, None, finish)


def _start_together(flats: list[torch.Tensor], comm: Communicator) -> Handle:
    counts = tuple(map(torch.Tensor.numel, flats))
    room, order = _arrangement(counts, comm.size, flats[0].device)
    by_rank = flats[0].new_empty(sum(room))
    parts = [each[of_rank(count, comm)] for each, count in zip(flats, counts)]
    torch.cat(parts, out=by_rank.split(room)[comm.index])
    return _start(by_rank, room, comm, functools.partial(_hand_out, by_rank, order, flats))


def _hand_out(by_rank: torch.Tensor, order: torch.Tensor, flats: list[torch.Tensor]) -> None:
    parts = by_rank.index_select(0, order).split(list(map(torch.Tensor.numel, flats)))
    for target, part in zip(flats, parts):
        target.copy_(part)


@functools.lru_cache(maxsize=8)
def _arrangement(
    counts: tuple[int, ...], size: int, device: torch.device
) -> tuple[list[int], torch.Tensor]:
    """How many elements each rank sends, and where among them all each tensor's elements are."""
    table = torch.tensor([lengths(count, size) for count in counts], device="cpu")
    owners = torch.arange(size, device="cpu").repeat(len(counts)).repeat_interleave(table.flatten())
    order = owners.argsort(stable=True).argsort()
    return table.sum(0).tolist(), order.to(device, torch.int32)
