"""A group's collectives that nobody has waited for.

Lanes run them side by side, but a program written for NCCL may count on their order.
"""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Iterable
from typing import NamedTuple

import torch

from perseus.torch import cuda
from perseus.torch.ddp.backend.work import Work


class Span(NamedTuple):
    storage: int
    start: float
    end: float
    is_written: bool

    def conflicts_with(self, other: Span) -> bool:
        overlaps = self.start < other.end and other.start < self.end
        return self.storage == other.storage and overlaps and (self.is_written or other.is_written)


def spans_of(written: Iterable[torch.Tensor], read: Iterable[torch.Tensor]) -> list[Span]:
    spans = []
    for tensors, is_written in ((written, True), (read, False)):
        for tensor in tensors:
            at = tensor.data_ptr()
            start, end = (at, at + tensor.nbytes) if tensor.is_contiguous() else (0, math.inf)
            spans.append(Span(tensor.untyped_storage().data_ptr(), start, end, is_written))
    return spans


class InFlight:
    def __init__(self) -> None:
        self._spans: dict[Work, list[Span]] = {}  # oldest first
        self._by_storage: dict[int, set[Work]] = {}
        self._lock = threading.Lock()

    def add(self, work: Work, spans: list[Span], gpus: Iterable[int]) -> None:
        with self._lock:
            self._spans[work] = spans
            for span in spans:
                self._by_storage.setdefault(span.storage, set()).add(work)
        streams = {gpu: cuda.current_stream(gpu) for gpu in gpus}
        work.on_settled = functools.partial(self._note_settled, streams)

    def _note_settled(self, streams: dict[int, int], work: Work) -> None:
        """That another stream waits, such as a future's, does nothing for the caller's."""
        if all(cuda.current_stream(gpu) == stream for gpu, stream in streams.items()):
            self._remove(work)

    def _remove(self, work: Work) -> None:
        work.on_settled = None
        with self._lock:
            for storage in {span.storage for span in self._spans.pop(work, ())}:
                self._by_storage[storage].remove(work)
                if not self._by_storage[storage]:
                    del self._by_storage[storage]

    def works(self) -> list[Work]:
        with self._lock:
            return list(self._spans)

    def settle_all(self) -> None:
        for work in self.works() if self._spans else ():
            work.settle()
        self._drop_completed()

    def make_way_for(self, spans: list[Span]) -> None:
        self._drop_completed()
        for span in spans if self._spans else ():
            with self._lock:
                neighbours = self._by_storage.get(span.storage, ())
                rivals = [w for w in neighbours if any(map(span.conflicts_with, self._spans[w]))]
            for work in rivals:
                work.settle()

    def _drop_completed(self) -> None:
        while self._spans and (oldest := self._oldest()) and oldest.is_completed():
            self._remove(oldest)

    def _oldest(self) -> Work | None:
        with self._lock:
            return next(iter(self._spans), None)
