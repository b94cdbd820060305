"""Tells host memory from device memory on a rank that has the stand-in, as CUDA would.

Inside `kept_apart()` each storage has a place, and the GPU goes by the name `cpu:1`. What a test
makes without naming a device is on the GPU. What Perseus or an optimizer makes so is on the host.

A dispatch mode sees the operations. Factories and moves are patched instead: a function mode is off
during backward, and changes what Perseus sees of `.grad`.
"""

import contextlib
import functools
import itertools
import sys
import threading
from unittest import mock

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map_only

from perseus import _core
from perseus.torch import cuda
from perseus.torch.ops import shards
from support.processes import ROOT

HOST, GPU = torch.device("cpu"), torch.device("cpu", 1)
# Of what torch's C++ makes from nothing, for a device that it cannot tell us. It fits either.
_OPEN = None

_FACTORIES = (
    "arange", "as_tensor", "empty", "empty_like", "empty_strided", "eye", "full", "full_like",
    "linspace", "ones", "ones_like", "rand", "rand_like", "randint", "randn", "randn_like",
    "randperm", "scalar_tensor", "sparse_coo_tensor", "tensor", "zeros", "zeros_like",
)  # fmt: skip
_NEW = ("new_empty", "new_empty_strided", "new_full", "new_ones", "new_tensor", "new_zeros")
# Like torch's own code, these could not act on `is_cuda`, and so are told no.
_NEED_CUDA = (cuda.__name__, "perseus.torch.ddp.backend.work")
_HOST_ROUTINES = ("back_up", "checksum", "orthonormalize", "swap_memory")

_TAKE_INDICES = ("index", "index_put", "index_put_", "_index_put_impl_")
_TAKE_NO_HOST_SCALAR = ("cat", "stack", "dot", "_fused_", "_amp_")
_TAGS_OF_READS = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
_READS = ("item", "is_nonzero", "_coalesce", "coalesce", "_to_sparse", "to_sparse")

_real_device, _real_to = torch.Tensor.device.__get__, torch.Tensor.to

_places = {}  # by storage, with a weak reference that keeps its address from being used again
_pointers = {}  # the place of each address that `data_ptr()` has given
_violations, _read_lists = [], []


@contextlib.contextmanager
def kept_apart():
    """Fails if host and device memory meet where CUDA would raise or crash, even if that is caught.

    Tensors from before count as the GPU's. Threads that start inside are checked too. It cannot go
    with a default device or torch.compile, and a pickle brings every tensor back on the host.
    """
    shards._arrangement.cache_clear()  # it has host tensors from before
    try:
        with contextlib.ExitStack() as stack:
            for owner, name, value in _replacements():
                stack.enter_context(mock.patch.object(owner, name, value))
            with _checking_this_thread():
                yield
        assert not _violations, "\n".join(_violations)
    finally:
        for each in (_places, _pointers, _violations):
            each.clear()


@contextlib.contextmanager
def reads():
    """Yields a list that gets "file:line: operation" whenever the host would wait for the GPU.

    That is for a value, a shape that depends on values, a blocking copy either way, or a stream.
    Waits inside the core are the stand-in's to count.
    """
    assert isinstance(torch.Tensor.device, property), "this works only inside kept_apart()"
    _read_lists.append(found := [])
    try:
        yield found
    finally:
        _read_lists.pop()


@contextlib.contextmanager
def no_reads():
    """It fails only at its end, so that no other rank is left waiting."""
    with reads() as found:
        yield
    assert not found, "the host waits for the GPU at\n" + "\n".join(found)


def _storages(tensor):
    tensor = getattr(tensor, "_local_tensor", tensor)  # of a DTensor
    with torch._C._DisableTorchDispatch():
        parts = (tensor._values(), tensor._indices()) if tensor.is_sparse else (tensor,)
    return [each.untyped_storage() for each in parts if torch._C._has_storage(each)]


def _place(tensor):
    storages = _storages(tensor)
    return _places.get(storages[0]._cdata, (GPU,))[0] if storages else HOST


def _put(tensor, place):
    for storage in _storages(tensor):
        _places[storage._cdata] = place, StorageWeakRef(storage)
    return tensor


def _device(tensor):
    return (_place(tensor) or GPU) if _real_device(tensor) == HOST else _real_device(tensor)


def _caller():
    """The module whose code has called the function that calls this."""
    return sys._getframe(2).f_globals.get("__name__", "")


def _where():
    """The innermost line of this repository's."""
    frame, folders = sys._getframe(), (f"{ROOT}/perseus/", f"{ROOT}/tests/")
    while frame:
        path = frame.f_globals.get("__file__") or ""  # a function that is sent has no other
        if path != __file__ and path.startswith(folders):
            return f"{path.removeprefix(f'{ROOT}/')}:{frame.f_lineno}"
        frame = frame.f_back
    return "torch"


def _refuse(reason):
    _violations.append(f"{_where()}: {reason}")
    raise RuntimeError(_violations[-1])


def _note_read(what):
    for found in _read_lists:
        found.append(f"{_where()}: {what}")


def _note_copy(source, target, non_blocking):
    if (source, target) == (GPU, HOST):  # memory is not pinned, so this always blocks
        _note_read("a copy to the host")
    elif (source, target) == (HOST, GPU) and not non_blocking:
        _note_read("a blocking copy to the GPU")


def _tensors(tree):
    return [each for each in tree_flatten(tree)[0] if torch.is_tensor(each)]


def _common_place(name, tensors, written):
    places = list(map(_place, tensors))
    if GPU not in places:
        is_open = _OPEN in places and not any(x.dim() for x in tensors if _place(x) == HOST)
        return _OPEN if is_open or not places else HOST
    for each in (x for x, place in zip(tensors, places) if place == HOST):
        if each.dim() or any(each is x for x in written) or name.startswith(_TAKE_NO_HOST_SCALAR):
            _refuse(
                f"Expected all tensors to be on the same device, but {name} has one of shape "
                f"{list(each.shape)} on the host and others on the GPU"
            )
    return GPU


def _check(func, name, args, kwargs):
    """Returns the place of the outputs."""
    given = dict(zip((each.name for each in func._schema.arguments), args), **kwargs)
    if name.startswith("lift_fresh"):  # a Python number or list, such as an index
        return HOST
    if name == "set_" and not torch.is_tensor(args[1] if args[1:] else None):
        return _place(args[0])
    if name == "copy_":
        source, target = _place(args[1]) if torch.is_tensor(args[1]) else _OPEN, _place(args[0])
        _note_copy(source, target, given.get("non_blocking"))
        return target or (source if source == GPU else _OPEN)
    needs_values = name in _READS or any(tag in func.tags for tag in _TAGS_OF_READS)
    if name in _TAKE_INDICES:
        indices = _tensors(given["indices"])
        needs_values = any(each.dtype is torch.bool for each in indices)
        if _place(args[0]) == GPU and HOST in map(_place, indices):
            _note_copy(HOST, GPU, False)
            given["indices"] = [each for each in indices if _place(each) != HOST]
    is_written = (x.name for x in func._schema.arguments if x.alias_info and x.alias_info.is_write)
    place = _common_place(name, _tensors(given), _tensors(list(map(given.get, is_written))))
    if place == GPU and needs_values and given.get("output_size") is None:
        _note_read(name)
    return place


class _Mode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        """Or torch would wrap each call, which is slow."""
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(hasattr(each, "__tensor_flatten__") for each in types):
            return NotImplemented  # it comes back with the plain tensors inside
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if func.namespace != "aten":  # a backend is free to take a tensor from each place
            return func(*args, **kwargs)
        if name.startswith("_foreach_"):  # each position is an operation of its own
            rows = [[x[i] if isinstance(x, list) else x for x in args] for i in range(len(args[0]))]
            places = [_check(func, name, row, kwargs) for row in rows]
        else:
            places = itertools.repeat(_check(func, name, args, kwargs))
        result = func(*args, **kwargs)
        for tensor, place in zip(_tensors(result), places):
            if place or name != "set_":
                _put(tensor, place)
        return result


@contextlib.contextmanager
def _checking_this_thread():
    # Not by `with`, which also sets flags for the whole process, and expects threads to nest.
    torch._C._push_on_torch_dispatch_stack(_Mode())
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def _named(device):
    """The place that a `device` argument stands for; None if it is the meta device."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return GPU if device.type == "cuda" or device == GPU else HOST if device == HOST else None


def _factory(real):
    @functools.wraps(real)
    def make(*args, device=None, **kwargs):
        source = args[0] if args and torch.is_tensor(args[0]) else None
        if source is not None and real.__name__ == "as_tensor":
            return _to(source, device, *args[1:], **kwargs)
        is_test = not _caller().startswith(("perseus", "torch.optim"))
        if device is None and source is not None:
            place, made = _place(source), real(*args, **kwargs)
        else:
            place = (GPU if is_test else HOST) if device is None else _named(device)
            made = real(*args, device=HOST if place else device, **kwargs)
        if real.__name__ in ("tensor", "as_tensor", "new_tensor") and not is_test:
            _note_copy(HOST, place, False)
        return _put(made, place)

    return make


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, place, non_blocking):
        ctx.place = _place(tensor)
        _note_copy(ctx.place, place, non_blocking)
        return _put(tensor.clone(), place)

    @staticmethod
    def backward(ctx, grad):
        return _to(grad, ctx.place), None, None


def _to(tensor, *args, **kwargs):
    if args and torch.is_tensor(args[0]):
        args = _device(args[0]), args[0].dtype, *args[1:]
    device = kwargs.pop("device", None)
    if args and not isinstance(args[0], torch.dtype):
        device, *args = args
    if args and (args[0] is None or isinstance(args[0], torch.dtype)):
        kwargs["dtype"], *args = args
    kwargs.update(zip(("non_blocking", "copy"), args))
    place = None if device is None else _named(device)
    moved = _real_to(tensor, device=HOST if place else device, **kwargs)
    if place is None or place == _device(tensor):
        return moved
    return _Move.apply(moved, place, kwargs.get("non_blocking"))


def _replacements():
    tensor, real = torch.Tensor, torch.Tensor.__base__
    from_numpy, frombuffer, run = torch.from_numpy, torch.frombuffer, threading.Thread.run
    load, finish = torch.load, cuda.finish
    device_of, group = cuda.device_of, torch._C._group_tensors_by_device_and_dtype

    def is_cuda(self):
        return _caller().startswith("perseus") and _caller() not in _NEED_CUDA and on_gpu(self)

    def on_gpu(self):
        return _device(self) == GPU

    def finish_noted(device):
        _note_read("cuda.finish")
        finish(device)

    def tolist(self):
        _note_copy(_place(self), HOST, False)
        with torch._C._DisableTorchDispatch():
            return real.tolist(self)

    def numpy(self, force=False):
        """Tests may, as on a real GPU: see gpu.py."""
        if on_gpu(self) and _caller().startswith("perseus") and not force:
            _refuse("numpy() of a tensor on the GPU")
        _note_copy(_place(self), HOST, False)
        with torch._C._DisableTorchDispatch():
            return real.numpy(self, force=force)

    def data_ptr(self):
        if address := real.data_ptr(self):
            _pointers[address] = _place(self)
        return address

    def on_host_only(name, routine):
        def call(*args):
            if GPU in map(_pointers.get, tree_flatten(args)[0]):
                _refuse(f"_core.{name} runs on the host, and was given memory of the GPU")
            return routine(*args)

        return call

    def group_by_place(lists, with_indices=False):
        groups = {}
        for place in dict.fromkeys(_device(x) for x in lists[0] if x is not None):
            kept = [i for i, x in enumerate(lists[0]) if x is not None and _device(x) == place]
            found = group([[each[i] for i in kept] if each else [] for each in lists], with_indices)
            for (_, dtype), (members, indices) in found.items():
                groups[place, dtype] = members, [kept[i] for i in indices]
        return groups

    def load_to(file, map_location=None, **options):
        if map_location is None or _named(map_location) != GPU:
            return load(file, map_location, **options)
        return tree_map_only(tensor, lambda each: _to(each, GPU), load(file, HOST, **options))

    def run_checked(thread):
        with _checking_this_thread():
            run(thread)

    members = {
        tensor: {
            "device": property(_device),
            "is_cuda": property(is_cuda),
            "to": _to,
            "cpu": lambda self: _to(self, HOST),
            "cuda": lambda self, device=None, non_blocking=False: _to(
                self, GPU, None, non_blocking
            ),
            "tolist": tolist,
            "numpy": numpy,
            "data_ptr": data_ptr,
            **{name: _factory(getattr(real, name)) for name in _NEW},
        },
        torch: {
            "from_numpy": lambda array: _put(
                from_numpy(array), HOST if _caller().startswith("perseus") else GPU
            ),
            "load": load_to,
            "frombuffer": lambda *args, **kwargs: _put(frombuffer(*args, **kwargs), HOST),
            **{name: _factory(getattr(torch, name)) for name in _FACTORIES},
        },
        torch._C: {"_group_tensors_by_device_and_dtype": group_by_place},
        threading.Thread: {"run": run_checked},
        cuda: {
            "device_of": lambda self: device_of(self) if on_gpu(self) else None,
            "as_device": lambda device: GPU,
            "finish": finish_noted,
        },
        _core: {name: on_host_only(name, getattr(_core, name)) for name in _HOST_ROUTINES},
    }
    return [(owner, *item) for owner, each in members.items() for item in each.items()]
