"""The methods by which torch.distributed, in Python and in C++, calls a process group."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from perseus._core import Kind
from perseus.runtime.communicators import Communicator
from perseus.runtime.job import Job
from perseus.torch import cuda
from perseus.torch.compat import distributed
from perseus.torch.ddp.backend import BACKEND, futures, operations
from perseus.torch.ddp.backend.futures import Lineage
from perseus.torch.ddp.backend.in_flight import InFlight, spans_of
from perseus.torch.ddp.backend.membership import Membership
from perseus.torch.ddp.backend.work import Pending, Several, Work
from perseus.torch.ops import handles, rows
from perseus.torch.ops.handles import BAD_ARGUMENT, Handle

Tensor = torch.Tensor
Tensors = Sequence[Tensor]
_Start = Callable[[Communicator, bool], Handle]

_Base: Any = dist.ProcessGroup


def _listed(given: Any) -> list[Any]:
    """Programs that call a group's methods themselves may leave the outer list out."""
    return [given] if isinstance(given, Tensor) else list(given)


def _nested(given: Any) -> list[Any]:
    return [given] if given and isinstance(given[0], Tensor) else list(given)


def _all_of(lists: Sequence[Tensors]) -> list[Tensor]:
    return list(itertools.chain.from_iterable(lists))


def _op_of(opts: Any) -> Any:
    return dist.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)


def _root_of(opts: Any) -> int:
    return int(getattr(opts, "rootRank", opts or 0))


class Group(_Base):  # type: ignore[misc]
    # Torch asks these of what `_get_backend` returns.
    supports_splitting = supports_coalescing = False

    def __init__(self, options: Any) -> None:
        super().__init__(options.group_rank, options.group_size)
        distributed.adapt_to_join(Work)
        self.membership = Membership(options)
        self._comm = self.membership.comm
        self._in_flight = InFlight()
        self._lineage = Lineage(self._comm, "callback")
        self._coalesced: list[Work] | None = None
        self._group_name, self._group_desc = options.group_id, ""

    def comm_for_gradients(self) -> tuple[Job, Communicator]:
        return self.membership.owner.job, self._comm

    def _run(
        self, kind: Kind, starts: Sequence[_Start], outputs: Tensors, inputs: Tensors, opts: Any
    ) -> Work:
        comm, waits = self._comm, not getattr(opts, "asyncOp", True)
        callback = futures.running_callback()
        is_in_callback = callback is not None and callback.group is comm
        lineage = (callback if callback and is_in_callback else self._lineage).child()
        name, handle = lineage.name if is_in_callback else None, None
        try:
            gpus = {gpu for gpu in map(cuda.device_of, (*outputs, *inputs)) if gpu is not None}
            blocks = waits and not gpus
            spans = [] if waits else spans_of(outputs, inputs)
            self._in_flight.settle_all() if waits else self._in_flight.make_way_for(spans)
            if len(starts) == 1 and name is None:
                handle = starts[0](comm, blocks)
        except BAD_ARGUMENT as error:
            handles.refuse(kind, name, error, comm)
            raise
        if handle is None:
            handle = handles.group(
                kind,
                name,
                lambda members: [start(members, False) for start in starts],
                comm,
                blocks,
            )
        work = self._work(handle, outputs, lineage)
        work.wait() if waits else self._in_flight.add(work, spans, gpus)
        return work

    def _work(
        self, pending: Pending | None, outputs: Tensors, lineage: Lineage | None = None
    ) -> Work:
        work = Work(pending, list(outputs), lineage)
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def allreduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Work:
        tensors, op = _listed(tensors), _op_of(opts if op is None else op)
        if len(tensors) == 1 and tensors[0].is_sparse:
            return self._allreduce_sparse(tensors[0], op)
        starts = [partial(operations.allreduce, each, op) for each in tensors]
        return self._run(Kind.ALLREDUCE, starts, tensors, (), opts)

    allreduce_coalesced = allreduce

    def _allreduce_sparse(self, tensor: Tensor, op: Any) -> Work:
        with handles.refusing(Kind.ALLGATHER, None, self._comm):
            is_mean = operations.is_sparse_mean(op)
        total = rows.sparse_sum(tensor, None, is_mean, self._comm)().coalesce()
        with torch.no_grad():
            return self._work(None, [tensor.copy_(total)])

    def reduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Work:
        tensors, root = _listed(tensors), _root_of(opts)
        op = _op_of(opts if hasattr(opts, "reduceOp") else op)
        starts = [partial(operations.reduce, each, root, op) for each in tensors]
        return self._run(Kind.ALLREDUCE, starts, tensors, (), opts)

    def broadcast(self, tensors: Any, opts: Any = None, root: int = 0) -> Work:
        tensors, root = _listed(tensors), root or _root_of(opts)
        starts = [partial(operations.broadcast, each, root) for each in tensors]
        return self._run(Kind.BROADCAST, starts, tensors, (), opts)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        outputs, inputs = _nested(outputs), _listed(inputs)
        starts = [partial(operations.allgather, *pair) for pair in zip(outputs, inputs)]
        return self._run(Kind.ALLGATHER, starts, _all_of(outputs), inputs, opts)

    def allgather_coalesced(self, by_rank: Any, inputs: Tensors, opts: Any = None) -> Work:
        return self.allgather([list(each) for each in zip(*by_rank)], inputs, opts)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        starts = [partial(operations.allgather_single, *pair) for pair in zip(outputs, inputs)]
        return self._run(Kind.ALLGATHER, starts, outputs, inputs, opts)

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        outputs, inputs, op = _listed(outputs), _nested(inputs), _op_of(opts)
        starts = [partial(operations.reduce_scatter, *pair, op) for pair in zip(outputs, inputs)]
        return self._run(Kind.REDUCESCATTER, starts, outputs, _all_of(inputs), opts)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        scatter, op = operations.reduce_scatter_single, _op_of(opts)
        starts = [partial(scatter, *pair, op) for pair in zip(outputs, inputs)]
        return self._run(Kind.REDUCESCATTER, starts, outputs, inputs, opts)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, output_rows: Any, input_rows: Any, opts: Any = None
    ) -> Work:
        start = partial(operations.alltoall_single, output, tensor, output_rows, input_rows)
        return self._run(Kind.ALLTOALL, [start], [output], [tensor], opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        start = partial(operations.alltoall, outputs, inputs)
        return self._run(Kind.ALLTOALL, [start], outputs, inputs, opts)

    def gather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        outputs, inputs = _all_of(_nested(outputs)), _listed(inputs)
        start = partial(operations.gather, outputs, inputs[0], _root_of(opts))
        return self._run(Kind.ALLTOALL, [start], outputs, inputs, opts)

    def scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        outputs, inputs = _listed(outputs), _all_of(_nested(inputs))
        start = partial(operations.scatter, outputs[0], inputs, _root_of(opts))
        return self._run(Kind.ALLTOALL, [start], outputs, inputs, opts)

    # Their names before torch 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def barrier(self, opts: Any = None) -> Work:
        """It also ends the collectives before it, on the GPU too."""
        own = self._run(Kind.BARRIER, [operations.barrier], (), (), opts)
        confirm = self.membership.owner.job.engine.confirm
        return Work(Several([*self._in_flight.works(), own], confirm), [])

    def send(self, tensors: Tensors, receiver: int, tag: int = 0) -> Work:
        self._in_flight.make_way_for(spans_of((), tensors))
        return self._work(self.membership.messages.send(tensors[0], receiver, tag), tensors)

    def recv(self, tensors: Tensors, sender: int, tag: int = 0) -> Work:
        self._in_flight.make_way_for(spans_of(tensors, ()))
        return self._work(self.membership.messages.receive(tensors[0], sender, tag), tensors)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        self._in_flight.make_way_for(spans_of(tensors, ()))
        return self._work(self.membership.messages.receive_from_any(tensors[0], tag), tensors)

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: torch.device) -> Work:
        works, self._coalesced = self._coalesced or [], None
        return Work(Several(works), [])

    def shutdown(self) -> None:
        self.membership.end()

    def abort(self) -> None:
        self.membership.abort()

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), torch.device("cuda")]

    def _get_backend(self, device: torch.device) -> Group:
        return self

    def getBackendName(self) -> str:
        return BACKEND

    def getGroupName(self) -> str:
        return str(self._group_name)

    def setGroupName(self, name: str) -> None:
        self._group_name = name

    def getGroupDesc(self) -> str:
        return self._group_desc

    def setGroupDesc(self, description: str) -> None:
        self._group_desc = description
