"""All that Perseus asks of torch.cuda. The tests replace these to run without a GPU."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from perseus.torch.compat import names


def device_of(tensor: torch.Tensor) -> int | None:
    """None for a tensor that is on no GPU."""
    return tensor.get_device() if tensor.is_cuda else None


def current_stream(device: int) -> int:
    """The handle of the stream that this thread's work on the device goes to."""
    return names.raw_stream(device)


def current_stream_for_later(device: int) -> contextlib.AbstractContextManager[Any]:
    """Lets another thread allocate as this one would now."""
    return _using(torch.cuda.current_stream(device))


def default_stream(device: int) -> contextlib.AbstractContextManager[Any]:
    return _using(torch.cuda.default_stream(device))


@contextlib.contextmanager
def side_streams(devices: Iterable[torch.device]) -> Iterator[None]:
    """Makes a stream of torch's pool current on each."""
    with contextlib.ExitStack() as stack:
        for device in devices:
            stack.enter_context(_using(torch.cuda.Stream(device, priority=-1)))
        yield


@contextlib.contextmanager
def _using(stream: torch.cuda.Stream) -> Iterator[None]:
    # Left to itself, `stream()` would end by opening a context on a new thread's GPU, cuda:0.
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield


def finish(device: int) -> None:
    """Waits for the work on the current stream."""
    torch.cuda.current_stream(device).synchronize()


def note_use(tensor: torch.Tensor) -> None:
    """Keeps the memory from being reused until the current stream is through with it."""
    if tensor.is_cuda:
        tensor.record_stream(torch.cuda.current_stream(tensor.device))


def chosen_device(default: int) -> int:
    """This thread's GPU, or `default` if CUDA is not in use yet."""
    return torch.cuda.current_device() if torch.cuda.is_initialized() else default


def as_device(device: int) -> torch.device:
    return torch.device("cuda", device)


def has_gpu() -> bool:
    """Without initialising CUDA, which a later fork or CUDA_VISIBLE_DEVICES would mind."""
    return torch.version.cuda is not None and torch.cuda.device_count() > 0
