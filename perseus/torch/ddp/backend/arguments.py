"""The arguments of a group's methods. Programs that call them directly use shorter forms."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

Tensor = torch.Tensor
_Method = TypeVar("_Method", bound=Callable[..., Any])

_NO_TIMEOUT = timedelta(0)  # or less: the group's holds


def also_named(**names: str) -> Callable[[_Method], _Method]:
    """A method's short form, or that of a `Backend`, has other keywords: `tensor="tensors"`."""

    def decorate(method: _Method) -> _Method:
        @functools.wraps(method)
        def call(*given: Any, **named: Any) -> Any:
            for short in names.keys() & named.keys():
                if names[short] in named:
                    raise TypeError(f"{method.__name__}() got both {short} and {names[short]}")
                named[names[short]] = named.pop(short)
            return method(*given, **named)

        return cast(_Method, call)

    return decorate


def listed(given: Any) -> list[Any]:
    return [given] if isinstance(given, Tensor) else list(given)


def nested(given: Any) -> list[Any]:
    return [given] if given and isinstance(given[0], Tensor) else list(given)


def all_of(lists: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    return list(itertools.chain.from_iterable(lists))


def options_of(*given: Any, **named: Any) -> Any:
    """One of torch's objects of options, or the like of it for a root, an op and a timeout."""
    given += tuple(named.values())
    if given and hasattr(type(given[0]), "timeout"):
        return given[0]
    options = SimpleNamespace(reduceOp=dist.ReduceOp.SUM, rootRank=0, timeout=_NO_TIMEOUT)
    for each in given:
        if isinstance(each, timedelta):
            options.timeout = each
        elif isinstance(each, (dist.ReduceOp, dist.ReduceOp.RedOpType)):
            options.reduceOp = each
        elif each is not None:
            options.rootRank = operator.index(each)
    return options


def own_timeout(options: Any) -> timedelta | None:
    timeout: timedelta = options.timeout
    return timeout if timeout > _NO_TIMEOUT else None


def of_new_group(
    name: str, ranks: list[int], index: int, timeout: timedelta, store: dist.Store
) -> Any:
    """What torch would pass to the backend's constructor."""
    return SimpleNamespace(
        group_id=name,
        group_rank=index,
        group_size=len(ranks),
        global_ranks_in_group=ranks,
        timeout=timeout,
        store=dist.PrefixStore("cpu", dist.PrefixStore(name, store)),
    )
