"""DistributedOptimizer."""

from __future__ import annotations

import contextlib
import functools
import types
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from perseus.torch.compat import names
from perseus.torch.gradients.gradient import Method
from perseus.torch.horovod import reduce_ops
from perseus.torch.horovod.compression import Compression
from perseus.torch.horovod.optimizer_attributes import ATTRIBUTES, find_duplicates
from perseus.torch.horovod.optimizer_options import Options, ranks_of
from perseus.torch.horovod.process_sets import ProcessSet, global_process_set
from perseus.torch.horovod.wrapping import NamedParameters, Wrapping
from perseus.torch.optim.extensions import parameters_of, plain_of
from perseus.torch.reducer.tracker import between_passes

_PICKLE_FORMAT = 2


class _Step:
    """`step`, as a descriptor that wins over the instance's `__dict__`.

    A scheduler replaces `step` there. One that was made before wrapping has put in the plain
    optimizer's, which must not hide ours; one made later must not change the plain optimizer's.
    """

    def __init__(self, function: Any) -> None:
        self._function = function
        names.mark_hooked(function)

    def __get__(self, optimizer: Any, owner: type | None = None) -> Any:
        if optimizer is None:
            return self._function
        return optimizer._wrapping.patched_step or types.MethodType(self._function, optimizer)

    def __set__(self, optimizer: Any, step: Callable[..., Any]) -> None:
        optimizer._wrapping.patched_step = step

    def __delete__(self, optimizer: Any) -> None:
        optimizer._wrapping.patched_step = None


class _DistributedOptimizer:
    """The members that DistributedOptimizer adds to a subclass of the wrapped optimizer's class."""

    _wrapping: Wrapping

    def synchronize(self) -> None:
        """Waits until all gradients are reduced. All ranks must call it."""
        self._wrapping.synchronize(is_for_program=True)
        self._wrapping.synchronized = True

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Inside this context `step()` does not communicate: call `synchronize()` before it."""
        before, self._wrapping.skips_synchronize = self._wrapping.skips_synchronize, True
        try:
            yield
        finally:
            self._wrapping.skips_synchronize = before

    @_Step
    def step(self, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        """Reduces what backward has not, then updates. A closure's gradients are reduced too."""
        wrapping = self._wrapping
        if wrapping.synchronized and not (wrapping.skips_synchronize or wrapping.combines_updates):
            warnings.warn(
                "optimizer.step() called without optimizer.skip_synchronize() context after "
                "optimizer.synchronize(); the ranks compare notes once more than they need to",
                stacklevel=2,
            )
        wrapping.synchronized = False
        return wrapping.step(closure, args, kwargs)

    def zero_grad(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapping.zero_grad(*args, **kwargs)

    def add_param_group(self, *args: Any, **kwargs: Any) -> None:
        self._wrapping.plain.add_param_group(*args, **kwargs)
        with self._wrapping.reducer.exclusive():
            self._wrapping.tracker.follow()

    def set_backward_passes_per_step(self, passes: int) -> None:
        self._wrapping.reducer.passes_per_step = _require_passes(passes)

    backward_passes_per_step = property(
        lambda self: self._wrapping.reducer.passes_per_step, set_backward_passes_per_step
    )

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy is as distributed as the original. For a checkpoint, use `state_dict()`."""
        wrapping = self._wrapping
        named = [(name, parameter) for parameter, name in wrapping.tracker.name_all().items()]
        options, passes = dict(vars(wrapping.options)), wrapping.reducer.passes_per_step
        return _unpickle, (_PICKLE_FORMAT, wrapping.plain, named, options, passes)


@functools.cache
def _distributed_class(plain_class: Any) -> Any:
    # Members go into the class itself, so that `super(type(opt), opt).step()` is the plain step.
    members = {**ATTRIBUTES, **vars(_DistributedOptimizer), "__slots__": ("_wrapping",)}
    del members["__dict__"], members["__weakref__"]
    return type(plain_class)(plain_class.__name__, (plain_class,), members)


def _distribute(plain: Any, named: NamedParameters, options: Options, passes: int) -> Any:
    distributed: Any = object.__new__(_distributed_class(plain.__class__))
    distributed.__dict__ = plain.__dict__
    distributed._wrapping = Wrapping(plain, named, options, passes)
    weakref.finalize(distributed, between_passes, distributed._wrapping.release).atexit = False
    return distributed


# Pickles name the next two functions and their arguments.
def _unpickle(version: int, *contents: Any) -> Any:
    if version > _PICKLE_FORMAT:
        raise ValueError(f"this optimizer was pickled in format {version}, by a newer Perseus")
    plain, named, options, passes = contents
    return _distribute(plain, named, Options(**options), passes)


def _wrap(plain: Any, named: NamedParameters, method: Method, op: int, passes: int) -> Any:
    """Format 1."""
    compression = method.compressor or (
        Compression.none if method.wire is None else Compression.fp16
    )
    options = Options(op, method.predivide, compression, method.sparse_as_dense, method.ranks)
    return _distribute(plain, named, options, passes)


def _require_passes(passes: int) -> int:
    if not passes > 0:
        raise ValueError(f"backward_passes_per_step is {passes}; it must be at least 1")
    return passes


def _require_names(named: list[Any], optimizer: Any) -> None:
    if not all(isinstance(item, tuple) and len(item) == 2 for item in named):
        raise ValueError("named_parameters must hold (name, parameter) tuples")
    repeated = sorted(map(str, find_duplicates(name for name, _ in named)))
    if repeated:
        raise ValueError(f"names in named_parameters must be unique: {', '.join(repeated)}")
    known = {id(parameter) for _, parameter in named}
    unnamed = [list(each.shape) for each in parameters_of(optimizer) if id(each) not in known]
    if unnamed:
        raise ValueError(
            f"named_parameters lacks {len(unnamed)} of the optimizer's parameters; "
            f"the first has shape {unnamed[0]}"
        )


def _require_groups(groups: Any) -> None:
    if isinstance(groups, list):
        members = [member for group in groups for member in group]
        if all(map(torch.is_tensor, members)) and len(set(map(id, members))) == len(members):
            return
    elif groups is None or groups > 0:
        return
    raise ValueError("groups must be a positive number, or lists of tensors with none in two")


def DistributedOptimizer(
    optimizer: torch.optim.Optimizer,
    named_parameters: NamedParameters | None = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = reduce_ops.Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns `optimizer` as an instance of a subclass whose gradients are reduced over the ranks.

    The two share their attributes, so state, options and schedulers carry over.

    Args:
        named_parameters: Names by which ranks match parameters, and errors refer to them. It may
            hold more than the optimizer does. Without it, parameters are matched by position.
        compression: `Compression.fp16` sends FP16 everywhere; `Compression.none` leaves the choice
            to PERSEUS_ALLREDUCE_DTYPE. A `Compressor` of your own is called for each gradient.
        backward_passes_per_step: Gradients accumulate locally for this many passes. A step may
            come after fewer or more.
        op: With Adasum each rank steps with its own gradients, and the changes are combined.
        gradient_predivide_factor: With Average, divides before the sum, and multiplies after it.
        num_groups, groups: Checked but not needed: gradients always travel in fixed buckets.
        sparse_as_dense: Sends sparse gradients as dense tensors instead of gathering their rows.
        process_set: The ranks to reduce over. On any other rank the optimizer works alone.
    """
    ranks = ranks_of(process_set)
    options = Options(op, gradient_predivide_factor, compression, sparse_as_dense, ranks)
    if not options.config().average and gradient_predivide_factor != 1:
        raise ValueError("gradient_predivide_factor needs op=Average")
    if num_groups:
        warnings.warn("num_groups= is deprecated; use groups=", DeprecationWarning, stacklevel=2)
    _require_groups(num_groups or None if groups is None else groups)
    named = [] if named_parameters is None else list(named_parameters)
    if named_parameters is not None:
        _require_names(named, optimizer)
    named = [(str(name), parameter) for name, parameter in named]
    passes = _require_passes(backward_passes_per_step)
    return _distribute(plain_of(optimizer), named, options, passes)
