"""A data loader, and a mixin that has a thread read ahead for it."""

from __future__ import annotations

import contextlib
import itertools
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any


class BaseDataLoader:
    """A subclass defines `__len__` and `_iterate`."""

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} does not define __len__()")

    def __iter__(self) -> Iterator[Any]:
        yield from map(self._process_batch, self._iterate())

    def _iterate(self) -> Iterable[Any]:
        """The batches of one epoch."""
        raise NotImplementedError(f"{type(self).__name__} does not define _iterate()")

    def _process_batch(self, batch: Any) -> Any:
        """Runs on the thread that takes the batch."""
        return batch


class _Prefetcher(Iterator[Any]):
    """One epoch. The queue has each batch in a tuple, and then the exception that ends them."""

    def __init__(self, iterate: Callable[[], Iterable[Any]], depth: int) -> None:
        self._queue: queue.Queue[tuple[Any] | BaseException] = queue.Queue(depth)
        self._taking = threading.Lock()  # only one taker would get the end
        self._is_closed = self._has_ended = False
        self._thread = threading.Thread(
            target=self._fill, args=(iterate,), name="perseus-loader", daemon=True
        )
        self._thread.start()

    def _fill(self, iterate: Callable[[], Iterable[Any]]) -> None:
        try:
            for batch in iterate():
                self._queue.put((batch,))
                if self._is_closed:
                    break
        except BaseException as error:
            self._queue.put(error)
        else:
            self._queue.put(StopIteration())

    def __next__(self) -> Any:
        with self._taking:
            item = StopIteration() if self._has_ended else self._queue.get()
            if isinstance(item, BaseException):
                self._has_ended = True
                raise item
        return item[0]

    def close(self) -> None:
        self._is_closed = True
        with contextlib.suppress(Exception):  # in a batch that nobody wants
            for _ in self:
                pass
        self._thread.join()


class AsyncDataLoaderMixin:
    """Comes before a `BaseDataLoader` among the bases, and reads that many batches ahead.

    With a size of 0 there is no thread. `debug_data_loader` has no effect.
    """

    _iterate: Callable[[], Iterable[Any]]
    _process_batch: Callable[[Any], Any]

    def __init__(
        self,
        async_loader_queue_size: int = 64,
        debug_data_loader: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self.async_loader_queue_size = async_loader_queue_size
        self.debug_data_loader = debug_data_loader
        self._prefetcher: _Prefetcher | None = None
        super().__init__(*args, **kwargs)

    def __iter__(self) -> Iterator[Any]:
        """A loop that was left early is continued by the next one."""
        yield from map(self._process_batch, self._read_ahead())

    def _read_ahead(self) -> Iterable[Any]:
        if self.async_loader_queue_size <= 0:
            return self._iterate()
        if self._prefetcher and (first := list(itertools.islice(self._prefetcher, 1))):
            return itertools.chain(first, self._prefetcher)
        # Not at the end of the last epoch, where it would race with a sampler's set_epoch().
        self._prefetcher = _Prefetcher(self._iterate, self.async_loader_queue_size)
        return self._prefetcher

    def close_async_loader(self) -> None:
        """Drops the batches that are waiting, and ends the thread."""
        if self._prefetcher:
            self._prefetcher.close()
            self._prefetcher = None
