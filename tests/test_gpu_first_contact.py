"""The tests of `scripts/gpu-check --quick`, the most telling first, on one pool of two ranks.

They use `torch.cuda` only through tensors, so the stand-in runs the same lines as a GPU. There Gloo
takes the place of torch's NCCL. Expected weights are those of one process in float64.
"""

import contextlib

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as Ddp

import perseus.torch.horovod as hvd
from perseus.torch.optim import LAMB, ShardedOptimizer, mixed_precision
from support import gpu
from support.blocks import assert_within_blocks
from support.feed import reduced
from support.groups import EXACT, HAS_BACKEND, TURNED_OFF, run_in_group
from support.jobs import TWO_RANKS
from support.reference import FLOATS, all_values, assert_rounded, bits, values, widened
from support.training import OneOfTheRanks, OneProcess, loss_of, network, sgd, train

pytestmark = pytest.mark.gpu

TORCHS_OWN = "nccl" if gpu.IS_REAL else "gloo"
# CPU-Reduce comes first, since it works even where NCCL refuses to let ranks share a GPU.
TRANSPORTS = {"CPU-Reduce": gpu.variables(nccl=False), "NCCL": gpu.variables()}
WIDTH, STEPS = 401, range(5)  # several buckets, and shards of different sizes


@pytest.fixture
def job(pools, request):
    return pools[TWO_RANKS].configure(**EXACT, **TRANSPORTS[getattr(request, "param", "NCCL")])


on_each_transport = pytest.mark.parametrize("job", TRANSPORTS, indirect=True)


def as_a_script(program):
    """Calls `program(device)`. The ranks of other tests have the GPU as torch's default device,
    which would hide a tensor that Perseus makes on the host by mistake.
    """

    def run():
        device = torch.empty(0).device
        has_default = torch._C._len_torch_function_stack()
        with torch.overrides._pop_mode_temporarily() if has_default else contextlib.nullcontext():
            return program(device)

    return run


def model_on(device):
    """Its weights lose nothing in FP16."""
    return network(WIDTH, 6).half().float().to(device)


def assert_as_one_process(weights, device, optimizer_of=sgd, tolerance=1e-4):
    """`tolerance` is a share of how far training has moved each tensor. Returns their bits."""
    model = model_on(device).double()
    train(OneProcess(), model, optimizer_of(model), STEPS, width=WIDTH, dtype=torch.float64)
    tensors = zip(weights, model.named_parameters(), model_on(device).parameters())
    assert len(weights) == len(list(model.parameters()))
    for found, (name, expected), start in tensors:
        assert found.device == expected.device
        error, change = (np.linalg.norm(widened(x) - widened(expected)) for x in (found, start))
        assert error < tolerance * change, f"{name} is off by {error:.3g}, and moved {change:.3g}"
    return b"".join(map(bits, weights))


def trained(model, optimizer):
    train(OneOfTheRanks(), model, optimizer, STEPS, width=WIDTH)
    return list(model.parameters())


def assert_same_on_both(results):
    assert len(set(results)) == 1, "the ranks' bits differ"


def test_control_torchs_own_nccl_works_here(job):
    """If this fails, the machine is at fault."""

    def reduce():
        dist.all_reduce(own := values(hvd.rank(), (100_001,)))
        assert_rounded(own, all_values(2, (100_001,)).sum(0))

    run_in_group(job, TORCHS_OWN, reduce)


@on_each_transport
def test_kernels_pack_and_unpack_tensors_of_any_size_and_alignment(job):
    def reduce():
        counts = [1, 3, 0, 255, 4097, 70_001, 300_007, *range(5, 70)]
        for dtype in [*FLOATS, torch.int8, torch.int16, torch.int32, torch.int64]:
            whole = values(hvd.rank(), (sum(counts) + len(counts),), dtype)
            everyone = all_values(2, whole.shape, dtype)
            expected, first, tensors = everyone[hvd.rank()].copy(), 0, []
            for count in counts:  # the element after each tensor must stay as it is
                tensors.append(whole[first : first + count])
                expected[first : first + count] = 2 * everyone[:, first : first + count].sum(0)
                first += count + 1
            hvd.grouped_allreduce_(tensors, op=hvd.Sum, prescale_factor=2)
            assert_rounded(whole, expected)

    job.run(reduce)


@on_each_transport
def test_kernels_convert_to_16_bits_and_notice_an_overflow(job):
    def reduce():
        own, everyone = values(hvd.rank(), (300_001,)), all_values(2, (300_001,))
        found = widened(hvd.allreduce(own, compression=hvd.Compression.fp16))
        error = np.abs(found - everyone.mean(0))
        assert (error <= 2.0**-9 * np.abs(everyone).mean(0) + 1e-7).all()
        assert error.max() > 1e-5, "they went as FP32"
        own[-1] = everyone[:, -1] = 1e30
        found = widened(hvd.allreduce(own, compression=hvd.Compression.fp16))
        np.testing.assert_allclose(found, everyone.mean(0), 1e-6, 4e-3)

    job.run(reduce)


@pytest.mark.parametrize("width", [16, 8, 4])
def test_kernels_give_the_hosts_bits_in_blocks(pools, width):
    def reduce():
        everyone = all_values(2, (300_001,)) * np.logspace(-30, 30, 300_001)
        (found,) = reduced(torch.tensor(everyone[hvd.rank()], dtype=torch.float32))
        assert_within_blocks(widened(found.cpu()), everyone, width)
        return bits(found)

    results = []
    for has_nccl in (False, True):  # CPU-Reduce has the host's kernels
        variables = gpu.variables(has_nccl, hosts=[0, 1])
        results += pools[TWO_RANKS].configure(PERSEUS_WIRE_BITS=str(width), **variables).run(reduce)
    assert len(set(results)) == 1


@on_each_transport
def test_a_horovod_step(job):
    def program(device):
        model = model_on(device)
        model[0].bias.data += hvd.rank()
        optimizer = hvd.DistributedOptimizer(sgd(model), model.named_parameters())
        hvd.broadcast_parameters(model.state_dict(), root_rank=0)
        hvd.broadcast_optimizer_state(optimizer, root_rank=0)
        return assert_as_one_process(trained(model, optimizer), device)

    assert_same_on_both(job.run(as_a_script(program)))


def wrapped_in_ddp(model, device, **options):
    return Ddp(model, [device] if gpu.IS_REAL else None, bucket_cap_mb=1, **options)


DDP_SETTINGS = {
    "stock, as the control": TURNED_OFF,
    "by default": {},
    "with the NaN check": {"PERSEUS_ALLREDUCE_NANCHECK": "1"},
    "on its own communicator": {"PERSEUS_GPU_TRANSPORT": "nccl", **EXACT},
    "in 16 bits": {"PERSEUS_ALLREDUCE_DTYPE": "0"},
}


@pytest.mark.parametrize("way", DDP_SETTINGS)
def test_ddp_beside_torchs_own_nccl(job, way):
    """A hook makes a collective of torch's in the middle of backward, as SyncBatchNorm does."""
    is_exact = way != "in 16 bits"

    def program(device):
        model, calls = model_on(device), torch.ones(1, device=device)
        model[6].weight.register_hook(lambda _: dist.all_reduce(calls))
        ddp = wrapped_in_ddp(model, device, find_unused_parameters=is_exact)
        weights = trained(ddp, sgd(ddp))
        assert calls.item() == 2 ** len(STEPS)
        return assert_as_one_process(weights, device, tolerance=1e-4 if is_exact else 1e-2)

    before = len(job.printed())
    assert_same_on_both(run_in_group(job, TORCHS_OWN, as_a_script(program), **DDP_SETTINGS[way]))
    said = job.printed()[before:]
    is_handed_over = TORCHS_OWN != "gloo" and way in ("by default", "with the NaN check")
    assert ("which is fastest" in said) == is_handed_over, said
    assert "travel by NCCL" in said or is_handed_over or "stock" in way, said


if HAS_BACKEND:

    def test_fsdp_on_the_backend(job):
        def program(device):
            from torch.distributed.device_mesh import init_device_mesh
            from torch.distributed.fsdp import fully_shard

            model, mesh = model_on(device), init_device_mesh(device.type, (2,))
            for module in (*model[::2], model):
                fully_shard(module, mesh=mesh)
            weights = [each.full_tensor().detach() + 0 for each in trained(model, sgd(model))]
            return assert_as_one_process(weights, device)

        assert_same_on_both(run_in_group(job, "perseus", as_a_script(program)))


@pytest.mark.parametrize("front_end", ["DistributedOptimizer", "DDP"])
@pytest.mark.recent_torch
def test_o2_skips_an_overflow_and_keeps_master_weights(job, front_end):
    def program(device):
        model = model_on(device)
        model, optimizer = mixed_precision(model, sgd(model), max_loss_scale=2**10)
        if front_end == "DDP":
            model = wrapped_in_ddp(model, device)
        else:
            optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
        for step, factor in [(0, 1e9 if hvd.rank() else 1), *((step, 1) for step in STEPS)]:
            optimizer.zero_grad()
            optimizer.scale_loss(loss_of(model, step, WIDTH)(hvd.rank()) * factor).backward()
            optimizer.step()
        assert optimizer.scale_loss(torch.ones((), device=device)).item() == 2**9
        masters = optimizer.state_dict()["mixed_precision"]["weights"]
        masters = [masters[index].to(device) for index in range(len(masters))]
        assert all(map(torch.equal, model.parameters(), [each.half() for each in masters]))
        return assert_as_one_process(masters, device, tolerance=3e-2)

    assert_same_on_both(run_in_group(job, TORCHS_OWN, as_a_script(program)))


@pytest.mark.parametrize(
    "wrap", [hvd.DistributedOptimizer, ShardedOptimizer], ids=["all", "shards"]
)
def test_lamb(job, wrap):
    def lamb(model):
        return LAMB(model.parameters(), lr=0.01, eps=1e-4, weight_decay=0.1, max_grad_norm=0.01)

    def program(device):
        model = model_on(device)
        weights = trained(model, wrap(lamb(model), model.named_parameters()))
        return assert_as_one_process(weights, device, lamb, tolerance=1e-3)

    assert_same_on_both(job.run(as_a_script(program)))


if hasattr(torch.amp, "GradScaler"):

    def test_autocast_with_a_loss_scale_that_starts_too_high(job):
        def program(device):
            model, scaler = (
                model_on(device),
                torch.amp.GradScaler(device.type, 2.0**70, 2, 2.0**-60),
            )
            optimizer = hvd.DistributedOptimizer(sgd(model), model.named_parameters())
            for step in (0, *STEPS):
                optimizer.zero_grad()
                with torch.autocast(device.type, torch.float16):
                    loss = loss_of(model, step, WIDTH)(hvd.rank())
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
            assert scaler.get_scale() == 2**10
            return assert_as_one_process(list(model.parameters()), device, tolerance=3e-2)

        assert_same_on_both(job.run(as_a_script(program)))
