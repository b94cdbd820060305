"""An optimizer's state as shards. State that is loaded stays whole until the next step."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import torch

from perseus.runtime import current
from perseus.runtime.communicators import Communicator
from perseus.torch import cuda
from perseus.torch.ops import collectives, objects, shards, tensors
from perseus.torch.ops.options import ReduceOptions
from perseus.torch.optim.extensions import parameters_of
from perseus.torch.reducer import policy
from perseus.torch.reducer.reducer import Reducer

# These are of the whole parameter, which their shape cannot tell if that is a scalar too.
_COUNTERS = ("step", "mu_product", "eta", "mu")
_SUM = ReduceOptions()


def is_by_element(key: str, value: Any) -> bool:
    return torch.is_tensor(value) and key not in _COUNTERS


def _in_order_of(parameter: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_sparse or tensor.stride() != parameter.stride():
        return torch.empty_like(parameter, dtype=tensor.dtype).copy_(tensor.detach().to_dense())
    return tensor


class Shards:
    def __init__(self, reducer: Reducer, label: str) -> None:
        self.reducer, self._label = reducer, label
        self._place: tuple[int, int] | None = None  # the rank and the size that it is cut for
        self._job: Callable[[], Any] = lambda: None  # in which that was
        self._compared: list[int] = []

    @property
    def is_cut(self) -> bool:
        return self._place is not None

    @property
    def is_of_an_earlier_job(self) -> bool:
        return self.is_cut and self._job() is not current.running()

    def note_whole(self) -> None:
        self._place = None

    def _comm(self) -> Communicator | None:
        """None for a rank that is alone."""
        job, config = current.job(), self.reducer.config
        comm = config.comm_in(job)
        if comm and job.comms.host:
            comm = policy.choose_among(job, comm, config).comm_for_gradients(job, comm)
        comm = comm if comm and comm.size > 1 else None
        if self._place and self._place != (comm and (comm.index, comm.size)):
            raise RuntimeError(
                f"this ShardedOptimizer has the share of rank {self._place[0]} of "
                f"{self._place[1]}, and the job has changed: load a state_dict() into it"
            )
        return comm

    def cut(self, plain: Any, masters: MutableMapping[torch.Tensor, torch.Tensor]) -> None:
        """Before each update."""
        comm, parameters = self._comm(), parameters_of(plain)
        if hasattr(plain, "_sum_over_shards"):
            plain._sum_over_shards = comm and self._sum
        if comm is None:
            return
        if self._compared != list(map(id, parameters)) or self._job() is not current.job():
            self._compare(parameters, comm)
        for parameter in () if self._place else parameters:
            state = plain.state.get(parameter, {})
            if state:  # in a new dict, as a state_dict() shares the old one
                plain.state[parameter] = {
                    key: shards.own(_in_order_of(parameter, value), comm).clone()
                    if is_by_element(key, value)
                    else value
                    for key, value in state.items()
                }
            if parameter in masters:
                masters[parameter] = shards.own(
                    _in_order_of(parameter, masters[parameter]), comm
                ).clone()
        self._place, self._job = (comm.index, comm.size), weakref.ref(current.job())

    def _compare(self, parameters: Sequence[torch.Tensor], comm: Communicator) -> None:
        """The gradients are matched by name, and the shards by position."""
        name = f"{self._label}.shards"
        names = {id(gradient.parameter): gradient.name for gradient in self.reducer.gradients}
        with objects.refusing_comparison(name, comm):
            require_shardable(parameters)
        facts = {
            names.get(
                id(each), f"parameter {index}"
            ): f"number {index}, with strides {each.stride()},"
            for index, each in enumerate(parameters)
        }
        objects.require_same("the order or the layout of the parameters", facts, name, comm)
        self._compared = list(map(id, parameters))

    def _sum(self, tensor: torch.Tensor) -> torch.Tensor:
        name, waits = f"{self._label}.norms", cuda.device_of(tensor) is None
        handle = collectives.allreduce(tensor, name, _SUM, wait=waits, comm=self._comm())
        return handle.result_in_stream()  # type: ignore[no-any-return]

    def own(self, parameter: torch.Tensor) -> torch.Tensor:
        comm = self._comm()
        if comm is None:
            return parameter.detach()
        return shards.own(parameter, comm)

    def of(self, parameter: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """This rank's shard of it, and of its gradient."""
        comm = self._comm()
        if comm is None:
            return parameter.detach(), parameter.grad
        grad = _in_order_of(parameter, parameter.grad)
        return shards.own(parameter, comm), shards.own(grad, comm)

    def gather(self, updated: Sequence[torch.Tensor]) -> None:
        if comm := self._comm():
            flats = list(map(shards.flat, updated))
            shards.gather(flats, f"{self._label}.parameters after the step", comm)

    def make_whole(
        self,
        states: dict[int, dict[str, Any]],
        masters: dict[int, torch.Tensor],
        parameters: Mapping[int, torch.Tensor],
    ) -> None:
        """The parts of a state_dict, on the host. A GPU holds only one parameter's at a time."""
        comm = self._comm()
        assert comm
        name = f"{self._label}.state_dict(), which all ranks of a ShardedOptimizer must call"
        for number, parameter in parameters.items():
            places = [(masters, number)] if number in masters else []
            if number in states:
                state = states[number] = dict(states[number])
                places += [(state, key) for key in sorted(state) if is_by_element(key, state[key])]  # type: ignore[misc]
            wholes = [torch.empty_like(parameter, dtype=owner[key].dtype) for owner, key in places]
            flats = list(map(shards.flat, wholes))
            for each, (owner, key) in zip(flats, places):
                each[shards.of_rank(len(each), comm)] = owner[key]
            shards.gather(flats, name, comm)
            for whole, (owner, key) in zip(wholes, places):
                owner[key] = whole.cpu()


def require_shardable(parameters: Sequence[torch.Tensor]) -> None:
    for parameter in parameters:
        tensors.require_dense(parameter)
        if not shards.has_no_gaps(parameter):
            raise ValueError(
                f"a parameter of shape {list(parameter.shape)} has gaps in its memory, and cannot "
                "be sharded: make it contiguous"
            )
