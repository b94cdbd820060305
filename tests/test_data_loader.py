"""The classes of `horovod.data`."""

import itertools
import threading

import pytest

from perseus.torch.horovod.data import AsyncDataLoaderMixin, BaseDataLoader
from support.processes import wait_until

pytestmark = pytest.mark.oldest


class Plain(BaseDataLoader):
    def __init__(self, batches):
        self.batches, self.epoch, self.read = batches, 0, 0

    def __len__(self):
        return len(self.batches)

    def _iterate(self):
        for batch in self.batches:
            self.read += 1
            yield self.epoch, batch

    def _process_batch(self, batch):
        assert threading.current_thread() is threading.main_thread()
        return batch


class Ahead(AsyncDataLoaderMixin, Plain):
    pass


def threads():
    return [each for each in threading.enumerate() if each.name == "perseus-loader"]


@pytest.mark.parametrize("size", [0, 1, 64])
@pytest.mark.parametrize("reads_the_end", [True, False])
def test_each_epoch_is_that_of_the_plain_loader(size, reads_the_end):
    batches = [1, None, KeyError("a batch like any other"), 4]
    plain, ahead = Plain(batches), Ahead(async_loader_queue_size=size, batches=batches)
    for plain.epoch in range(3):
        ahead.epoch = plain.epoch
        assert list(itertools.islice(ahead, len(ahead) + reads_the_end)) == list(plain)
    ahead.close_async_loader()


def test_an_endless_epoch_is_read_ahead_continued_and_closed():
    loader = Ahead(3, batches=itertools.count())
    for first in (0, 2):
        assert list(itertools.islice(loader, 2)) == [(0, first), (0, first + 1)]
    # Three are in the queue, and one waits for room.
    assert wait_until(lambda: loader.read == 4 + 3 + 1, 10) and threads()
    loader.close_async_loader()
    assert loader.read == 8 and wait_until(lambda: not threads(), 10)


def test_an_error_comes_after_the_batches_before_it():
    batches = iter(Ahead(batches=(1 // each for each in (1, 0))))
    assert next(batches) == (0, 1)
    with pytest.raises(ZeroDivisionError):
        next(batches)
