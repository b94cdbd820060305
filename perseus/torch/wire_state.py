"""The calls by which a program saves and loads the wire's state, and ends local steps."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from perseus.runtime import current
from perseus.runtime.communicators import Communicator
from perseus.torch.compat import fsdp
from perseus.torch.ddp import patches
from perseus.torch.ddp.backend import fsdp_gradients
from perseus.torch.ops import objects
from perseus.torch.reducer import checkpoint
from perseus.torch.reducer.checkpoint import Part
from perseus.torch.reducer.reducer import Reducer

_FORMAT = 1
_COMMON_KEYS = {"format", "rank", "size", "fsdp_sums"}
_NAME = "load_wire_state_dict"


def _front_end_of(owner: Any) -> Any:
    """None for a model whose gradients no reducer has."""
    if hasattr(owner, "_wrapping"):
        return owner._wrapping
    for module in owner.modules() if isinstance(owner, torch.nn.Module) else ():
        if isinstance(module, DistributedDataParallel):
            return patches.hook_of(module)
        if fsdp.is_sharded(module):
            return None
    raise TypeError(
        "this takes a DistributedOptimizer, a ShardedOptimizer, or a model under DDP or FSDP, "
        f"and not a plain {type(owner).__name__}"
    )


@contextlib.contextmanager
def _reducer_of(owner: Any) -> Iterator[Reducer | None]:
    if front_end := _front_end_of(owner):
        with front_end.reducer.exclusive():
            front_end.connect()
            yield front_end.reducer
    else:
        yield None


def _comm_of(reducer: Reducer | None) -> Communicator | None:
    return reducer.rounds.context.everyone if reducer and reducer.rounds else None


def _place(reducer: Reducer | None) -> tuple[int, int]:
    comm = _comm_of(reducer)
    return (comm.index, comm.size) if comm else (0, 1)


def synchronize_weights(owner: Any) -> None:
    """Under local steps, gives all hosts the mean of their weights. All ranks call it.

    `owner` is the distributed optimizer, or the DDP model. Without local steps it does nothing.
    """
    with _reducer_of(owner) as reducer:
        if reducer and reducer.rounds:
            reducer.rounds.policy.synchronize_weights(reducer.gradients)


def wire_state_dict(owner: Any) -> dict[str, Any]:
    """This rank's residuals, scales, counters and outer state. Call it between two steps.

    `owner` is the distributed optimizer, or the model under DDP or FSDP.
    """
    with _reducer_of(owner) as reducer:
        rank, size = _place(reducer)
        state = {"format": _FORMAT, "rank": rank, "size": size, "fsdp_sums": fsdp_gradients.sums}
        return {**state, **(checkpoint.save(reducer) if reducer else {})}


def load_wire_state_dict(owner: Any, states: Part | Sequence[Part]) -> None:
    """Takes what the ranks' `wire_state_dict` has returned. All ranks call it.

    The list of all of them serves a job of any size. At the same size a rank's own is enough, and
    any rank's is if there are no residuals and no changes under way.
    """
    with _reducer_of(owner) as reducer:
        comm, (rank, size) = _comm_of(reducer), _place(reducer)
        with objects.refusing_comparison(_NAME, comm) if comm else contextlib.nullcontext():
            first, own = _choose(states, rank, size)
            if first.keys() == _COMMON_KEYS:  # such as of a lone rank under DDP
                reducer = None
            for part in [first, *own]:
                if reducer:
                    checkpoint.require_fit(reducer, part)
        if comm:
            objects.require_same("the wire state", {"it": f"of {_moment(first)}"}, _NAME, comm)
        fsdp_gradients.sums = first["fsdp_sums"]
        if reducer:
            settings = (reducer.rounds.context.job if reducer.rounds else current.job()).settings
            checkpoint.load(reducer, settings, first, is_same_job=first["size"] == size)
            factor = size / first["size"] if reducer.config.average else 1.0
            checkpoint.load_residuals(reducer, settings, own, factor)
            _front_end_of(owner).connect()


def _choose(states: Part | Sequence[Part], rank: int, size: int) -> tuple[Part, list[Part]]:
    """One for what all ranks have alike, and those whose residuals this rank takes over."""
    parts = list(states) if isinstance(states, Sequence) else [states]
    if not (parts and all(isinstance(x, Mapping) and x.keys() >= _COMMON_KEYS for x in parts)):
        raise ValueError("this is not what wire_state_dict() returns, nor a list of such")
    if (newest := max(each["format"] for each in parts)) > _FORMAT:
        raise ValueError(f"the wire state was saved in format {newest}, by a newer Perseus")
    if len(set(map(_moment, parts))) > 1:
        raise ValueError("the wire states were saved at different steps, or by different jobs")
    by_rank = {each["rank"]: each for each in parts}
    wanted = range(rank, parts[0]["size"], size)
    is_needed = any(map(checkpoint.is_of_one_rank, parts))
    if is_needed and (missing := [each for each in wanted if each not in by_rank]):
        raise ValueError(
            f"the wire state of rank {missing[0]} of {parts[0]['size']} is missing. Under these "
            "settings each rank has its own, so pass the list of them all"
        )
    own = [by_rank[each] for each in wanted if each in by_rank]
    return (own or parts)[0], own


def _moment(part: Part) -> str:
    progress = part.get("progress", {})
    # Under local steps each host has rounds of its own, and skips updates by itself.
    step = part.get("local_steps") or f"{progress.get('updates')}+{progress.get('held_steps')}"
    return f"step {step} of {part['size']} ranks"
