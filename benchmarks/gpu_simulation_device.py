"""A GPU of the stand-in, with the calls that torch would make on it."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_long, c_size_t, c_void_p

import torch

from support import gpu
from timing import WORLD

DEFAULT_STREAM = c_void_p(0)

_NON_BLOCKING, _DISABLE_TIMING = 1, 2
_NCCL_FLOAT32, _NCCL_SUM = 7, 0


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * 128),)


def _check(result: int) -> None:
    if result:
        gpu.require_no_violations()
        raise RuntimeError(f"the stand-in has returned error {result}")


class Device:
    """Its context is current inside a `with`. Only `compute` works outside."""

    def __init__(self, ordinal: int) -> None:
        self._ordinal, self._context = ordinal, c_void_p()
        self._cuda, self._nccl = gpu.stand_in(), ctypes.CDLL("libnccl.so.2")
        _check(self._cuda.cuInit(0))
        _check(self._cuda.cuDevicePrimaryCtxRetain(byref(self._context), ordinal))

    def __enter__(self) -> None:
        _check(self._cuda.cuCtxPushCurrent_v2(self._context))

    def __exit__(self, *_: object) -> None:
        _check(self._cuda.cuCtxPopCurrent_v2(None))

    def compute(self, seconds: float) -> None:
        _check(self._cuda.stand_in_compute(self._ordinal, None, c_long(round(seconds * 1e9))))

    def copy(self, to: torch.Tensor, source: torch.Tensor) -> None:
        addresses = c_void_p(to.data_ptr()), c_void_p(source.data_ptr())
        _check(self._cuda.cuMemcpyDtoDAsync_v2(*addresses, c_size_t(to.nbytes), DEFAULT_STREAM))

    def synchronize(self) -> None:
        with self:
            _check(self._cuda.cuStreamSynchronize(DEFAULT_STREAM))

    def new_stream(self) -> c_void_p:
        stream = c_void_p()
        _check(self._cuda.cuStreamCreateWithPriority(byref(stream), _NON_BLOCKING, 0))
        return stream

    def make_wait(self, stream: c_void_p, other: c_void_p) -> None:
        event = c_void_p()
        _check(self._cuda.cuEventCreate(byref(event), _DISABLE_TIMING))
        _check(self._cuda.cuEventRecord(event, other))
        _check(self._cuda.cuStreamWaitEvent(stream, event, 0))
        _check(self._cuda.cuEventDestroy_v2(event))

    def new_communicator(self) -> c_void_p:
        """All ranks call this."""
        communicator, name = c_void_p(), _UniqueId()
        _check(self._nccl.ncclGetUniqueId(byref(name)))
        name = _UniqueId.from_buffer_copy(WORLD.bcast(bytes(name)))
        connect = self._nccl.ncclCommInitRankConfig
        _check(connect(byref(communicator), WORLD.size, name, WORLD.rank, None))
        return communicator

    def allreduce(self, tensor: torch.Tensor, communicator: c_void_p, stream: c_void_p) -> None:
        data, count = c_void_p(tensor.data_ptr()), c_size_t(tensor.numel())
        reduce = self._nccl.ncclAllReduce
        _check(reduce(data, data, count, _NCCL_FLOAT32, _NCCL_SUM, communicator, stream))
