"""The dispatch mode that keeps host and device memory apart finds what CUDA would refuse."""

import contextlib
import threading

import pytest
import torch

import perseus.torch.horovod as hvd
from perseus import _core
from perseus.torch import cuda
from perseus.torch.ops import objects
from stand_in.kept_apart import (
    STEADY,
    is_on_gpu,
    on_host,
    runner,
)
from support import devices, gpu
from support.groups import HAS_BACKEND
from support.jobs import TWO_RANKS

# An old torch has no fused update or GradScaler for the CPU.
__test__ = HAS_BACKEND
pytestmark = pytest.mark.gpu
run = pytest.fixture(runner, name="run")


def in_a_hook():
    weight = torch.ones(2, requires_grad=True)
    weight.register_hook(lambda grad: grad + on_host(2))
    weight.sum().backward()


def on_a_thread():
    def work():
        with contextlib.suppress(RuntimeError):
            torch.ones(2) + on_host(2)

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


def in_inference_mode():
    with torch.inference_mode():
        torch.ones(2, 2) @ on_host(2, 2)


MISTAKES = {
    "a sum": (lambda: torch.ones(2) + on_host(2), "add has one of shape .2. on the host"),
    "a result of a result": (lambda: (on_host(2) * 2)[:1].exp() * torch.ones(1), "mul has"),
    "after a move": (lambda: torch.ones(2).cpu() - on_host(2).cuda(), "sub has"),
    "a host scalar that is written": (lambda: on_host().add_(torch.ones(())), "add_ has"),
    "stacked scalars": (lambda: torch.stack([on_host(), torch.ones(())]), "stack has"),
    "indices on the GPU": (lambda: on_host(2)[torch.arange(2)], "index has"),
    "sparse": (lambda: on_host(2) + torch.ones(2).to_sparse(), "add has"),
    "lists": (lambda: torch._foreach_add_([torch.ones(2)], [on_host(2)]), "_foreach_add_ has"),
    "in a hook": (in_a_hook, "test_device_mode.py:.*add has"),
    "on a thread": (on_a_thread, "add has"),
    "in inference mode": (in_inference_mode, "matmul has"),
    "numpy": (lambda: objects.from_bytes(torch.ones(2)), "ops/objects.py:.*numpy"),
    "an address": (lambda: _core.checksum([torch.ones(2).data_ptr()], [8]), "_core.checksum"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_fails_even_if_it_is_caught(pools, name):
    def work():
        mistake, message = MISTAKES[name]
        with pytest.raises(AssertionError, match=message), devices.kept_apart():  # noqa: SIM117
            with contextlib.suppress(RuntimeError):
                mistake()

    pools[TWO_RANKS].configure(**STEADY, **gpu.variables(seed=31)).run(work)


def test_each_kind_of_read_is_found(run):
    def work():
        tensor, host = torch.ones(2), on_host(2)
        for read in (
            lambda: tensor[0].item(),
            lambda: bool(tensor.any()),
            lambda: tensor.tolist(),
            lambda: tensor.numpy(),
            lambda: tensor.cpu(),
            lambda: tensor.to(host),
            lambda: host.copy_(tensor),
            lambda: host.to(tensor.device),
            lambda: tensor.nonzero(),
            lambda: tensor[tensor > 0],
            lambda: tensor[[0]],
            lambda: torch.equal(tensor, tensor),
            lambda: cuda.finish(0),
        ):
            for mode in (contextlib.nullcontext, torch.inference_mode):
                line = f"test_device_mode.py:{read.__code__.co_firstlineno}: "
                with pytest.raises(AssertionError, match=line), devices.no_reads(), mode():
                    read()
        with pytest.raises(AssertionError, match=r"perseus/torch/ops/rows\.py"), devices.no_reads():
            hvd.alltoall(tensor, torch.tensor([1, 1]))

    run(work)


def test_what_cuda_allows_passes(run):
    def work():
        tensor, host = torch.ones(2), on_host(2).requires_grad_()
        with devices.no_reads():
            assert is_on_gpu(tensor * on_host()) and is_on_gpu(tensor[torch.arange(2)])
            assert tensor.to(tensor.device) is tensor and host.cpu() is host
            assert is_on_gpu(host.to(tensor.device, non_blocking=True))
            assert is_on_gpu(torch.empty(1, device=cuda.as_device(0)))
            assert not is_on_gpu(host.new_empty(1)) and host.sum().item() == 2
            assert list(map(is_on_gpu, torch._foreach_neg([tensor, host]))) == [True, False]
            tensor[:1] = 3
        (host.cuda() * tensor).sum().backward()
        assert not is_on_gpu(host.grad) and host.grad.tolist() == [3, 1]
        assert is_on_gpu(tensor[on_host(1).long()]) and is_on_gpu(tensor.copy_(host))

    run(work)
