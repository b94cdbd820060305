"""Order against torch's own streams, which only a real GPU has. scripts/gpu-check runs these."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import perseus.torch.horovod as hvd
from support.jobs import GPU_KINDS
from support.pool import on_every_rank
from support.reference import all_values, assert_rounded, values
from support.training import loss_of, matches_one_process, network, sgd

pytestmark = pytest.mark.gpu

SHAPE = (300_000,)


@pytest.fixture(scope="module", params=["GPU, NCCL, 2 ranks", "GPU, CPU-Reduce, 2 ranks"])
def kind_of_job(request):
    return GPU_KINDS[request.param]


def keep_stream_busy(milliseconds=50):
    torch.cuda._sleep(milliseconds * 1_500_000)


def test_control_torchs_own_nccl_works_here(pools, tmp_path):
    """If this fails, the machine is at fault."""

    def reduce():
        dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=hvd.rank(), world_size=2)
        own = torch.ones(1000)
        dist.all_reduce(own)
        assert (own == 2).all()
        assert (hvd.allreduce(own, op=hvd.Sum) == 4).all()
        dist.destroy_process_group()

    shape, variables = GPU_KINDS["GPU, NCCL, 2 ranks"]
    pools[shape].configure(**variables).run(reduce)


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
def test_autocast_with_a_loss_scale_that_starts_too_high():
    model, scaler = network(width=64), torch.amp.GradScaler(init_scale=2.0**28)
    optimizer = hvd.DistributedOptimizer(sgd(model), model.named_parameters())
    losses = []
    for _ in range(25):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16):
            losses.append(loss_of(model, 0, width=64)(hvd.rank()))
        scaler.scale(losses[-1]).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2.0**28 and losses[-1] < losses[0]
    everyones = hvd.allgather(nn.utils.parameters_to_vector(model.parameters()), stack=True)
    assert (everyones == everyones[0]).all()


@on_every_rank
def test_graph_capture_is_refused():
    own = torch.ones(3)
    hvd.allreduce_(own)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        own.add_(1)
        with pytest.raises(ValueError, match="CUDA graph"):
            hvd.allreduce_(own)
    assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == hvd.size()
