"""Collectives that move rows: the parts of a tensor along its first dimension."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from perseus._core import Adasum, Kind
from perseus.errors import BadCallError
from perseus.runtime.communicators import Communicator
from perseus.torch import cuda
from perseus.torch.compat import names
from perseus.torch.ops import handles, tensors
from perseus.torch.ops.handles import BAD_ARGUMENT, Handle, core_name, refuse
from perseus.torch.ops.options import ReduceOptions


class Received:
    """An output that the core has allocated once it knows how many rows each rank sends.

    On the host it resizes `host_storage` and sets `rows`, with no Python code: see call_python.h.
    """

    rows: list[int]

    def __init__(self, source: torch.Tensor, row_shape: tuple[int, ...]) -> None:
        self.source = source
        self._row_shape = row_shape
        self.row_bytes = math.prod(row_shape) * source.element_size()
        self._output: torch.Tensor | None = None
        # The core's thread does not share the caller's mode, or its stream.
        self._inference = torch.is_inference_mode_enabled()
        device = cuda.device_of(source)
        self.host_storage = torch.UntypedStorage() if device is None else None
        if device is not None:
            self._stream = cuda.current_stream_for_later(device)

    def allocate(self, rows: list[int]) -> int:
        """On a GPU."""
        self.rows = rows
        with torch.inference_mode(self._inference), self._stream:
            self._output = self.source.new_empty((sum(rows), *self._row_shape))
        return self._output.data_ptr()

    @property
    def output(self) -> torch.Tensor:
        if self._output is None:
            with torch.inference_mode(self._inference):
                empty: Any = self.source.new_empty(0)
                self._output = empty.set_(self.host_storage, 0, (sum(self.rows), *self._row_shape))
        return self._output


def _plain(tensor: Any) -> torch.Tensor:
    tensors.require_dense(tensor)
    source: torch.Tensor = tensor.detach()
    tensors.address_of(source)
    return source if tensors.is_plain(source) else tensors.plain_copy(source)


def _require_rows(tensor: torch.Tensor, operation: str) -> int:
    if tensor.dim() == 0:
        raise ValueError(f"{operation} splits the first dimension, and a scalar has none")
    return tensor.shape[0]


def allgather(
    tensor: torch.Tensor,
    name: str | None,
    comm: Communicator,
    stack: bool = False,
    wait: bool = False,
    skips_joined: bool = False,
) -> tuple[Handle, Received]:
    """Stacks tensors of one shape, or concatenates them along a first dimension that may differ.

    With `skips_joined`, a rank that has joined gives no rows, where it would cause an error.
    """
    try:
        checked_name, source = core_name(name), _plain(tensor)
    except BAD_ARGUMENT as error:
        refuse(Kind.ALLGATHER, name, error, comm)
        raise
    shape = tuple(source.shape) if stack else tuple(source.shape) or (1,)
    received = Received(source, shape if stack else shape[1:])
    core = comm.channel.allgather(
        checked_name,
        tensors.type_name(source.dtype),
        shape,
        source.data_ptr(),
        received.row_bytes,
        not stack,
        skips_joined,
        tensors.place_of(source),
        received,
        wait,
    )
    return Handle(core, None, lambda: received.output), received


def _checked_splits(splits: Any, rows: int, size: int) -> list[int]:
    if splits is None:
        if rows % size:
            raise ValueError(f"{rows} rows cannot be split evenly among {size} ranks; give splits")
        return [rows // size] * size
    try:
        counts = [
            operator.index(n) for n in (splits.tolist() if torch.is_tensor(splits) else splits)
        ]
    except TypeError:
        raise ValueError("splits must be a list, or a 1-D tensor, of integers") from None
    if not counts:
        return _checked_splits(None, rows, size)
    if len(counts) != size:
        raise ValueError(f"splits has {len(counts)} entries for {size} ranks")
    if min(counts) < 0 or sum(counts) > rows:
        raise ValueError(f"splits is {counts}; none may be negative, and there are {rows} rows")
    return counts


def alltoall(
    tensor: torch.Tensor, splits: Any, name: str | None, comm: Communicator, wait: bool = False
) -> Handle:
    """The result is the rows that came, and how many from each rank."""
    try:
        checked_name, source = core_name(name), _plain(tensor)
        counts = _checked_splits(splits, _require_rows(source, "alltoall"), comm.size)
    except BAD_ARGUMENT as error:
        refuse(Kind.ALLTOALL, name, error, comm)
        raise
    received = Received(source, tuple(source.shape[1:]))
    core = comm.channel.alltoall(
        checked_name,
        tensors.type_name(source.dtype),
        source.shape,
        source.data_ptr(),
        received.row_bytes,
        counts,
        tensors.place_of(source),
        received,
        wait,
    )
    dtype, device = (
        (splits.dtype, splits.device) if torch.is_tensor(splits) else (torch.int32, "cpu")
    )
    return Handle(
        core,
        None,
        lambda: (received.output, torch.tensor(received.rows, dtype=dtype, device=device)),
    )


def reducescatter(
    tensor: torch.Tensor,
    name: str | None,
    options: ReduceOptions,
    comm: Communicator,
    wait: bool = False,
) -> Handle:
    """Where the rows do not divide evenly, the first ranks get one more."""
    try:
        checked_name, source = core_name(name), _plain(tensor)
        if options.adasum != Adasum.NO:
            raise BadCallError("reducescatter does not take op=Adasum")
        reduction = options.for_type(source.dtype)
        each, extra = divmod(_require_rows(source, "reducescatter"), comm.size)
    except BAD_ARGUMENT as error:
        refuse(Kind.REDUCESCATTER, name, error, comm)
        raise
    rows = [each + (index < extra) for index in range(comm.size)]
    source = source.to(reduction.dtype)
    target = source.new_empty((rows[comm.index], *source.shape[1:]))
    row_count = math.prod(source.shape[1:]) * reduction.parts
    core = comm.channel.reducescatter(
        reduction.core,
        checked_name,
        source.shape,
        source.data_ptr(),
        target.data_ptr(),
        [count * row_count for count in rows],
        comm.index,
        0,
        tensors.place_of(source),
        (source, target),
        wait,
        (),
    )
    dtype = tensor.dtype

    def finish() -> torch.Tensor:
        return tensors.make_usable_anywhere(target.to(dtype))

    return Handle(core, target, None if dtype is target.dtype else finish)


def sparse_sum(
    tensor: torch.Tensor, name: str | None, average: bool, comm: Communicator
) -> Callable[[], torch.Tensor]:
    """Gathers every rank's entries. Returns what waits for them; they are not coalesced."""

    def start(collector: Communicator) -> list[Handle]:
        if not (torch.is_tensor(tensor) and tensor.is_sparse):
            raise ValueError("expected a sparse COO tensor")
        values = names.values(tensor.detach())
        # The first is empty, and only has the ranks compare their shapes.
        parts = values.new_empty((0, *tensor.shape)), names.indices(tensor).t(), values
        return [allgather(part, None, collector, skips_joined=True)[0] for part in parts]

    handle = handles.group(Kind.ALLGATHER, name, start, comm)
    shape = tensor.shape

    def result() -> torch.Tensor:
        _, indices, values = handle.result()
        values = values / comm.size if average else values
        return torch.sparse_coo_tensor(indices.t(), values, shape, check_invariants=True)

    return result
