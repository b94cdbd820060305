"""Order against torch's own streams, which only a real GPU has. scripts/gpu-check runs these."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn

import perseus.torch.horovod as hvd
from support import gpu
from support.groups import HAS_BACKEND, run_in_group
from support.jobs import GPU_KINDS, TWO_RANKS
from support.pool import on_every_rank
from support.reference import all_values, assert_rounded, values
from support.training import (
    OneOfTheRanks,
    OneProcess,
    loss_of,
    matches_one_process,
    network,
    sgd,
    train,
)
from test_gpu_first_contact import DDP_SETTINGS, WIDTH, as_a_script, model_on, wrapped_in_ddp

pytestmark = pytest.mark.gpu

SHAPE = (300_000,)
STEPS_TO_SETTLE = 25  # DDP waits for its own timers in the first 10, and tuning takes longer


@pytest.fixture(scope="module", params=["GPU, NCCL, 2 ranks", "GPU, CPU-Reduce, 2 ranks"])
def kind_of_job(request):
    return GPU_KINDS[request.param]


@pytest.fixture
def nccl_job(pools):
    return pools[TWO_RANKS].configure(**gpu.variables())


def keep_stream_busy(milliseconds=50):
    torch.cuda._sleep(milliseconds * 1_500_000)


@contextlib.contextmanager
def running_ahead(is_checked=True):
    """Fails if the host waits for the stream inside.

    Loading a kernel, and a copy from the host, may wait too. So callers first do the same work
    unchecked, and have their inputs on the GPU beforehand.
    """
    torch.cuda.synchronize()
    hvd.barrier()
    keep_stream_busy(2000 if is_checked else 1)
    awake = torch.cuda.current_stream().record_event()
    yield
    assert not (is_checked and awake.query()), "the host has waited for the GPU"


@pytest.mark.parametrize("stream", ["default", "other"])
@on_every_rank
def test_a_collective_follows_the_current_stream(stream):
    given, everyone = values(hvd.rank(), SHAPE), all_values(hvd.size(), SHAPE)
    hvd.allreduce(given)
    with torch.cuda.stream(torch.cuda.Stream() if stream == "other" else None):
        for collective, expected in [
            (hvd.allreduce_, everyone.mean(0)),
            (hvd.allgather, everyone.flatten()),
            (lambda tensor: hvd.broadcast_(tensor, 1), everyone[1]),
        ]:
            own = torch.zeros(SHAPE)
            keep_stream_busy()
            own.copy_(given)
            assert_rounded(collective(own), expected)


@on_every_rank
def test_a_gathers_output_is_not_memory_that_is_still_in_use():
    own = values(hvd.rank(), SHAPE)
    hvd.allgather(own)
    with torch.cuda.stream(torch.cuda.Stream()):
        scratch = torch.zeros(hvd.size() * SHAPE[0])
        address = scratch.data_ptr()
        if hvd.rank() == 0:
            handle = hvd.allgather_async(own, "late")
        keep_stream_busy(200)
        scratch.fill_(7)
        del scratch
        hvd.barrier()
        result = hvd.allgather(own, "late") if hvd.rank() else hvd.synchronize(handle)
        assert result.data_ptr() == address
        assert_rounded(result, all_values(hvd.size(), SHAPE).flatten())


@on_every_rank
def test_a_collective_does_not_wait_for_other_streams():
    own = torch.ones(SHAPE)
    keep_stream_busy(1)
    hvd.allreduce_(own)
    with torch.cuda.stream(other := torch.cuda.Stream()):
        keep_stream_busy(1000)
    hvd.allreduce_(own)
    assert not other.query()
    other.synchronize()


@matches_one_process
def test_a_model_with_a_branch_on_another_stream(side):
    model, branch = network(depth=2), torch.cuda.Stream()
    optimizer = side.wrap(sgd(model), model)

    def forward(inputs):
        direct = model[:2](inputs)
        branch.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(branch):
            aside = model[2:](inputs)
            aside.register_hook(lambda _: keep_stream_busy())
        torch.cuda.current_stream().wait_stream(branch)
        return direct + aside

    for step in range(4):
        optimizer.zero_grad()
        side.mean(loss_of(forward, step)).backward()
        optimizer.step()
        torch.cuda.synchronize()
    return model.state_dict()


@on_every_rank
def test_graph_capture_is_refused():
    own = torch.ones(3)
    hvd.allreduce_(own)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        own.add_(1)
        with pytest.raises(ValueError, match="CUDA graph"):
            hvd.allreduce_(own)
    assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == hvd.size()


@on_every_rank
def test_any_stream_may_use_the_result_of_a_horovod_collective():
    given, expected = values(hvd.rank(), SHAPE), all_values(hvd.size(), SHAPE).mean(0)
    for collective in (hvd.allreduce_, lambda x: hvd.synchronize(hvd.allreduce_async_(x))):
        for milliseconds in (1, 200):  # the first turn loads the kernels, which may wait
            own, seen = torch.zeros(SHAPE), torch.zeros(SHAPE)
            torch.cuda.synchronize()
            keep_stream_busy(milliseconds)
            collective(own.copy_(given))
            with torch.cuda.stream(torch.cuda.Stream()):
                assert_rounded(seen.copy_(own), expected)


def train_ahead(model, forward, optimizer, before_step=lambda: None):
    """The last steps, in which the plan is steady, are all launched before the GPU starts one."""
    device, steps = model[0].weight.device, range(STEPS_TO_SETTLE + 2)
    batches = [values(hvd.rank(), (2, 4, WIDTH), seed=step) for step in steps]
    for is_checked, some in ((False, batches[:-2]), (True, batches[-2:])):
        with running_ahead(is_checked):
            for inputs, targets in some:
                optimizer.zero_grad()
                (forward(inputs) - targets).square().mean().backward()
                before_step()
                optimizer.step()
    alone = model_on(device)
    expected = train(OneProcess(), alone, sgd(alone), steps, width=WIDTH)
    torch.testing.assert_close(model.state_dict(), expected)


@pytest.mark.parametrize("synchronizes", [False, True], ids=["step", "synchronize"])
def test_the_host_runs_ahead_of_a_horovod_step(nccl_job, synchronizes):
    def program(device):
        model = model_on(device)
        optimizer = hvd.DistributedOptimizer(sgd(model), model.named_parameters())
        with optimizer.skip_synchronize() if synchronizes else contextlib.nullcontext():
            train_ahead(model, model, optimizer, *[optimizer.synchronize] * synchronizes)

    nccl_job.run(as_a_script(program))


@pytest.mark.parametrize("way", ["stock, as the control", "by default", "on its own communicator"])
def test_the_host_runs_ahead_of_ddp(nccl_job, way):
    def program(device):
        model = model_on(device)
        train_ahead(model, wrapped_in_ddp(model, device), sgd(model))

    run_in_group(nccl_job, "nccl", as_a_script(program), **DDP_SETTINGS[way])


if HAS_BACKEND:

    @pytest.mark.parametrize("backend", ["nccl", "perseus"], ids=["control", "backend"])
    @pytest.mark.parametrize("way", ["blocking", "work", "future"])
    def test_the_backend_orders_the_stream_and_lets_the_host_go(nccl_job, way, backend):
        def program(device):
            given, stream = values(hvd.rank(), SHAPE), torch.cuda.Stream()
            for is_checked in (False, True):
                own, seen = torch.zeros_like(given), torch.zeros_like(given)
                with torch.cuda.stream(stream):
                    with running_ahead(is_checked):
                        work = dist.all_reduce(own.copy_(given), async_op=way != "blocking")
                        if work:
                            (work.get_future() if way == "future" else work).wait()
                        seen.copy_(own)
                    assert_rounded(seen, all_values(2, SHAPE).sum(0))

        run_in_group(nccl_job, backend, as_a_script(program))


@pytest.mark.parametrize("way", ["by default", "on its own communicator"])
def test_ddp_with_sync_batch_norm(nccl_job, way):
    def program(device):
        def normalized(norm):
            return nn.Sequential(*model_on(device)[:6], norm(WIDTH), network(WIDTH, 2)).to(device)

        model, alone = normalized(nn.SyncBatchNorm), normalized(nn.BatchNorm1d)
        sides = (wrapped_in_ddp(model, device), [hvd.rank()]), (alone, [0, 1])
        for forward, ranks in sides:
            optimizer = sgd(forward)
            for step in range(4):
                batches = [values(rank, (2, 4, WIDTH), seed=step) for rank in ranks]
                inputs, targets = torch.cat(batches, dim=1)
                optimizer.zero_grad()
                (forward(inputs) - targets).square().mean().backward()
                optimizer.step()
        torch.testing.assert_close(model.state_dict(), alone.state_dict(), rtol=1e-4, atol=1e-4)

    run_in_group(nccl_job, "nccl", as_a_script(program), **DDP_SETTINGS[way])


@pytest.mark.parametrize("way", ["stock, as the control", "by default", "on its own communicator"])
def test_ddp_in_a_cuda_graph(nccl_job, way):
    """As torch's notes on CUDA graphs say: built on a side stream, and captured after 11 passes."""

    def program(device):
        model, alone, batch = model_on(device), model_on(device), values(0, (2, 4, WIDTH))

        def backward():
            (ddp(batch[0]) - batch[1]).square().mean().backward()

        torch.cuda.synchronize()
        with torch.cuda.stream(side := torch.cuda.Stream()):
            ddp = wrapped_in_ddp(model, device)
            for _ in range(11):
                model.zero_grad()
                backward()
        model.zero_grad()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
            backward()
        try:
            for step in range(2):
                batch.copy_(values(hvd.rank(), batch.shape, seed=step))
                graph.replay()
                alone.zero_grad()
                OneProcess().mean(loss_of(alone, step, WIDTH)).backward()
                found, expected = ([p.grad for p in x.parameters()] for x in (model, alone))
                torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-7)
        finally:
            torch.cuda.synchronize()
            graph.reset()  # or NCCL would not let go of the group's communicator

    variables = {**DDP_SETTINGS[way], "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}
    run_in_group(nccl_job, "nccl", as_a_script(program), **variables)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
def test_a_model_on_two_gpus_of_each_rank(nccl_job):
    def program(device):
        def trained(side):
            model, other = model_on(device), (device.index + 1) % torch.cuda.device_count()
            model[6:].cuda(other)
            optimizer = side.wrap(sgd(model), model)

            def forward(inputs):
                return model[6:](model[:6](inputs).cuda(other)).to(device)

            for step in range(4):
                optimizer.zero_grad()
                side.mean(loss_of(forward, step, WIDTH)).backward()
                optimizer.step()
            return model.state_dict()

        torch.testing.assert_close(trained(OneOfTheRanks()), trained(OneProcess()))

    nccl_job.run(as_a_script(program))
