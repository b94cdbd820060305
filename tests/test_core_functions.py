"""What the core offers to the gradient path beside collectives."""

import gc
import weakref

import pytest
import torch

from perseus import _core


def test_a_gated_hook_lets_one_call_through_for_each_time_that_it_is_freed():
    free, calls = {"a", "b"}, []
    hook = _core.gated_hook(free, "a", lambda *arguments: calls.append(arguments) or "ignored")
    assert [hook(1), hook(2)] == [None, None]
    free.add("a")
    hook(3)
    assert (free, calls) == ({"b"}, [("a", 2)])
    with pytest.raises(ZeroDivisionError):
        _core.gated_hook(free, 1, divmod)(0)


def test_a_cycle_through_a_gated_hook_is_collected():
    owner = torch.nn.Module()
    owner.hook = _core.gated_hook(set(), owner, owner.forward)
    reference = weakref.ref(owner)
    del owner
    gc.collect()
    assert reference() is None


def test_a_checksum_is_of_the_bytes_and_not_of_their_addresses():
    def checksum(*tensors):
        return _core.checksum([t.data_ptr() for t in tensors], [t.nbytes for t in tensors])

    x, empty = torch.arange(1000.0), torch.empty(0)
    assert checksum(x, empty) == checksum(x.clone(), empty) != checksum(-x, empty)
    with pytest.raises(ValueError, match="as many sizes as addresses"):
        _core.checksum([x.data_ptr()], [])


@pytest.mark.parametrize("offset", [0, 3])
def test_memory_is_backed_up_and_swapped(offset):
    def places(*lists):
        return [[each.data_ptr() for each in tensors] for tensors in lists]

    sizes = [1, 16, 1000]
    first = [torch.arange(size).to(torch.uint8) for size in sizes]
    second = [torch.zeros(size + offset, dtype=torch.uint8)[offset:] for size in sizes]
    assert _core.back_up(*places(first, second), sizes)
    assert all(map(torch.equal, first, second))
    assert not _core.back_up(*places([first[2][8:], first[2]], second[1:]), [16, 9])
    for each in first:
        each.fill_(7)
    _core.swap_memory(*places(first, second), sizes)
    assert [each.tolist() for each in first] == [[i % 256 for i in range(n)] for n in sizes]
    assert all((each == 7).all() for each in second)
