"""No code mixes host and device memory, and a steady step reads no value of the GPU's."""

import contextlib
import functools
import threading
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as Ddp

import perseus.torch.horovod as hvd
from perseus import _core
from perseus.job import current
from perseus.torch import cuda
from perseus.torch.ops import objects
from perseus.torch.optim import LAMB, ShardedOptimizer, grad_scaling, master_params, mixed_precision
from support import ddp_programs, devices, gpu
from support.groups import EXACT, HAS_BACKEND, run_in_group
from support.jobs import TWO_RANKS
from support.reference import values
from support.training import OneOfTheRanks, OneProcess, loss_of, network, sgd, train

# An old torch has no fused update or GradScaler for the CPU.
__test__ = HAS_BACKEND
pytestmark = pytest.mark.gpu

STEADY = {**EXACT, "HOROVOD_AUTOTUNE": "0"}
WIDE = 260  # a weight is then large enough to be scattered


@pytest.fixture
def run(pools):
    """Runs a function on two ranks, with host and device memory kept apart."""

    def run(function, *args, backend=None, **variables):
        def checked():
            with devices.kept_apart():
                return function(*args)

        variables = {**STEADY, **variables}
        job = pools[TWO_RANKS].configure(**variables, **gpu.variables(seed=31))
        return run_in_group(job, backend, checked, **variables) if backend else job.run(checked)

    return run


def on_host(*shape):
    return torch.ones(shape, device="cpu")


def is_on_gpu(tensor):
    return cuda.device_of(tensor) is not None


# The mode itself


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
    "in a hook": (in_a_hook, "test_devices.py:.*add has"),
    "on a thread": (on_a_thread, "add has"),
    "in inference mode": (in_inference_mode, "matmul has"),
    "numpy": (lambda: objects._unpickle(torch.ones(2)), "ops/objects.py:.*numpy"),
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
                line = f"test_devices.py:{read.__code__.co_firstlineno}: "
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


# No mixing


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_results_are_where_the_inputs_were(run, device):
    def work():
        first, second = (values(rank, (4, 2)).to(device) for rank in range(2))
        own, total = (first, second)[hvd.rank()], first + second
        rows = slice(2 * hvd.rank(), 2 * hvd.rank() + 2)
        splits, leaf = torch.tensor([2, 2], device="cpu"), own.clone().requires_grad_()
        for each in (hvd.allreduce, hvd.allgather, hvd.alltoall, hvd.reducescatter):
            each(leaf).sum().backward()
        pairs = [
            (hvd.allreduce(own.t(), op=hvd.Sum), total.t()),
            (hvd.allreduce_(own.clone(), op=hvd.Max), first.maximum(second)),
            (hvd.allreduce(first, op=hvd.Adasum), first),
            (hvd.grouped_allreduce([own, own])[1], total / 2),
            (hvd.allgather(own), torch.cat([first, second])),
            (hvd.grouped_allgather([own])[0], torch.cat([first, second])),
            (hvd.broadcast(own.t(), 1), second.t()),
            (hvd.alltoall(own, splits)[0], torch.cat([first[rows], second[rows]])),
            (hvd.reducescatter(own, op=hvd.Sum), total[rows]),
            (hvd.grouped_reducescatter([own], op=hvd.Sum)[0], total[rows]),
            (hvd.sparse_allreduce_async(own.to_sparse(), "sparse", hvd.Sum)().to_dense(), total),
            (leaf.grad, torch.full_like(own, 4)),
        ]
        for found, expected in pairs:
            assert is_on_gpu(found) == (device == "cuda")
            torch.testing.assert_close(found, expected)
        assert hvd.allgather_object(hvd.broadcast_object(hvd.rank(), 1)) == [1, 1]

    collectives = run(lambda: (gpu.count("collectives"), work(), gpu.count("collectives")))
    assert all((after > before) == (device == "cuda") for before, _, after in collectives)


class OnBoth(nn.Module):
    """Its middle layer is on the host."""

    def __init__(self, width):
        super().__init__()
        self.layers = network(width)
        self.layers[2].cpu()

    def forward(self, inputs):
        return self.layers[3:](self.layers[2](self.layers[:2](inputs).cpu()).cuda())


def adam(model, **options):
    return torch.optim.Adam(model.parameters(), eps=1e-3, **options)


def lamb(model):
    return LAMB(model.parameters(), eps=1e-3, max_grad_norm=0.01)


def distributed(optimizer, model, **options):
    return hvd.DistributedOptimizer(optimizer, model.named_parameters(), **options)


def sharded(optimizer, model):
    return ShardedOptimizer(optimizer, model.named_parameters())


def places_of(model, optimizer):
    state = [each for p in model.parameters() for each in optimizer.state[p].values()]
    return [is_on_gpu(each) for each in (*model.parameters(), *filter(torch.is_tensor, state))]


SETTINGS = {
    "plain": {},
    "NaN check": {"PERSEUS_ALLREDUCE_NANCHECK": "1"},
    "fused": {"AIAK_FUSED_OPTIMIZER": "1"},
    "replica check": {"PERSEUS_REPLICA_CHECK": "raise", "PERSEUS_REPLICA_CHECK_N_STEPS": "1"},
}


@pytest.mark.parametrize(("name", "make"), list(zip(SETTINGS, (lamb, adam, adam, sgd))))
def test_a_model_on_both_trains_as_in_one_process(run, name, make):
    def program(side, model, optimizer, forward):
        for step in range(3):
            optimizer.zero_grad()
            side.mean(loss_of(forward, step, WIDE)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            if step == 1:
                optimizer.load_state_dict(optimizer.state_dict())
        return [each.detach().cpu() for each in model.parameters()]

    def work():
        alone = network(WIDE).cpu()
        expected = program(OneProcess(), alone, make(alone), lambda x: alone(x.cpu()).cuda())
        for wrap in (distributed, sharded):
            model = OnBoth(WIDE)
            found = program(OneOfTheRanks(), model, wrap(make(model), model), model)
            torch.testing.assert_close(found, expected)

    run(work, **SETTINGS[name])


POWER_SGD = {"AIAK_POWERSGD_COMPRESSION": "1", "AIAK_START_COMPRESS_ITER": "1"}
INEXACT = {
    "accumulation": {"PERSEUS_ACCUMULATE_N_STEPS": "3"},
    "downsampling": {"PERSEUS_DOWNSAMPLE_N_ELEMENTS": "2"},
    "PowerSGD": POWER_SGD,
    "batched PowerSGD": {**POWER_SGD, "AIAK_POWERSGD_COMPRESSION": "2"},
    "automatic scale": {"PERSEUS_ALLREDUCE_DTYPE": "0", "PERSEUS_ALLREDUCE_GRADIENT_SCALE": "auto"},
}


@pytest.mark.parametrize("name", INEXACT)
def test_a_model_on_both_trains_as_on_the_host_across_a_restore(run, name):
    def program(model, device):
        optimizer = distributed(sgd(model), model)
        state = hvd.elastic.TorchState(model, optimizer)
        for action in (state.commit, state.restore, state.sync):
            for step in range(2):
                optimizer.zero_grad()
                loss_of(lambda x: model(x.to(device)).cuda(), step)(hvd.rank()).backward()
                optimizer.step()
            action()
        return [each.detach().cpu() for each in model.parameters()]

    def work():
        tolerance = {"atol": 1e-3, "rtol": 0} if name == "automatic scale" else {}
        model = network() if name == "batched PowerSGD" else OnBoth(6)  # which batches by device
        found, expected = program(model, "cuda"), program(network().cpu(), "cpu")
        torch.testing.assert_close(found, expected, **tolerance)

    run(work, **INEXACT[name])


def test_state_is_broadcast_and_repaired_to_where_it_belongs(run):
    def work():
        model = OnBoth(6)
        optimizer = adam(model)
        if hvd.rank() == 0:
            train(OneProcess(), model, optimizer, range(1))
        hvd.broadcast_parameters(model.state_dict(), 0)
        hvd.broadcast_optimizer_state(optimizer, 0)
        places = places_of(model, optimizer)
        for parameter in model.parameters():
            parameter.data += hvd.rank()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            train(OneOfTheRanks(), model, distributed(optimizer, model), range(2))
        assert places_of(model, optimizer) == places
        return places, [each.tolist() for each in model.parameters()]

    first, second = run(work, PERSEUS_REPLICA_CHECK="repair")
    assert first == second


def test_sync_brings_the_state_of_any_object_to_this_ranks_gpu(run):
    class Averages(dict):
        state_dict, load_state_dict = dict.copy, dict.update

    def work():
        averages = Averages(gpu=torch.full([1], hvd.rank()), host=on_host(1) * hvd.rank())
        hvd.elastic.TorchState(averages=averages).sync()
        return [(is_on_gpu(each), each.item()) for each in averages.values()]

    assert run(work) == [[(True, 0), (False, 0)]] * 2


def test_sync_batch_norm(run):
    def work():
        batches = [values(rank, (1 + 2 * rank, 3)).requires_grad_() for rank in range(2)]
        own, weights = batches[hvd.rank()], values(0, (4, 3), seed=1)
        rows, ours, torchs = (
            slice(hvd.rank(), 1 + 3 * hvd.rank()),
            hvd.SyncBatchNorm,
            nn.BatchNorm1d,
        )
        layers = ours(3, momentum=None), torchs(3, momentum=None)
        found = torch.autograd.grad(layers[0](own), own, weights[rows])
        expected = torch.autograd.grad(layers[1](torch.cat(batches)), own, weights)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(*(each.state_dict() for each in layers))

    run(work)


def test_sparse_gradients(run):
    def program(side, **options):
        torch.manual_seed(0)
        model = nn.Embedding(21, 6, sparse=True)
        optimizer = side.wrap(torch.optim.SGD(model.parameters(), 0.1, 0.9), model, **options)
        for step in range(3):
            optimizer.zero_grad()
            rows = [values(rank, (5,), torch.uint8, step).long() for rank in range(2)]
            side.mean(lambda rank: model(rows[rank]).square().mean()).backward()  # noqa: B023
            optimizer.step()
            hvd.broadcast_optimizer_state(optimizer, 0)
        return model.weight

    def work():
        for is_dense in (False, True):
            found = program(OneOfTheRanks(), sparse_as_dense=is_dense)
            torch.testing.assert_close(found, program(OneProcess()))

    run(work, **SETTINGS["NaN check"])


def test_adasum_and_join(run):
    def work():
        model = OnBoth(6)
        train(OneOfTheRanks(), model, distributed(sgd(model), model, op=hvd.Adasum))
        combined, model = [each.tolist() for each in model.parameters()], OnBoth(6)
        train(OneOfTheRanks(), model, distributed(sgd(model), model), range(2 + 2 * hvd.rank()))
        return combined, hvd.join()

    first, second = run(work, **SETTINGS["NaN check"])
    assert first == second


@pytest.mark.parametrize("name", ["plain", "downsampling", "accumulation"])
def test_the_nan_check_names_the_rank(run, name):
    def work():
        for options in ({}, {"compression": Halving}) if name == "plain" else ({},):
            model = OnBoth(6)
            optimizer = distributed(sgd(model), model, **options)
            (loss_of(model, 0)(0) * (torch.nan if hvd.rank() else 1)).backward()
            with pytest.raises(hvd.NonFiniteGradientError, match="from rank 1\n"):
                optimizer.step()

    run(work, **SETTINGS["NaN check"], **INEXACT.get(name, {}))


class Halving:
    compress = staticmethod(lambda tensor: (tensor / 2, None))
    decompress = staticmethod(lambda tensor, _: tensor * 2)


BACKENDS = ["gloo", "perseus"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_ddp(run, backend):
    def work():
        model = network()
        expected = train(OneProcess(), model, sgd(model))
        ddp = Ddp(network())
        ddp_programs.train(ddp)
        torch.testing.assert_close(ddp.module.state_dict(), expected)
        for program in (ddp_programs.unused, ddp_programs.sparse, ddp_programs.join):
            program()
        future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
        assert future.then(lambda done: is_on_gpu(done.value()[0] + 1)).wait()

    run(work, backend=backend)


def test_fsdp(run):
    def work():
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        model, alone = network(7), network(7)
        mesh = init_device_mesh("cpu", (2,))
        where = "torch.distributed.fsdp._fully_shard._fully_shard._get_device_from_mesh"
        with mock.patch(where, lambda mesh: devices.GPU):
            for module in (*model[::2], model):
                fully_shard(module, mesh=mesh)
        before = gpu.count("collectives")
        state = train(OneOfTheRanks(), model, sgd(model), range(2), width=7)
        assert gpu.count("collectives") > before
        found = {name: each.full_tensor() for name, each in state.items()}
        torch.testing.assert_close(found, train(OneProcess(), alone, sgd(alone), range(2), width=7))

    run(work, backend="perseus")


# Reads


def step_plainly(optimizer, model, loss):
    loss.backward()
    optimizer.step()


def step_clipped(optimizer, model, loss):
    loss.backward()
    optimizer.synchronize()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    with optimizer.skip_synchronize():
        optimizer.step()


def step_scaled(optimizer, model, loss):
    optimizer.scale_loss(loss).backward()
    optimizer.step()


def step_scaled_and_clipped(optimizer, model, loss):
    optimizer.scale_loss(loss).backward()
    nn.utils.clip_grad_norm_(master_params(optimizer), 0.1)
    with optimizer.skip_synchronize():
        optimizer.step()


def o2(make, **options):
    return lambda model: mixed_precision(model, make(model), **options)[1]


def steady_step(make=sgd, wrap=distributed, step=step_plainly, build=network, to_none=True):
    """Returns what takes another step, after the first few."""
    model = build()
    width, optimizer = model[0].in_features, make(model)
    forward, optimizer = (Ddp(model), optimizer) if wrap is Ddp else (model, wrap(optimizer, model))

    def take():
        optimizer.zero_grad(to_none)
        step(optimizer, model, loss_of(forward, 0, width)(hvd.rank()))

    for _ in range(3):
        take()
    return take


def steady_reads(*args, **options):
    take = steady_step(*args, **options)
    with devices.reads() as found:
        take()
    return found


def with_batch_norm():
    return nn.Sequential(*network(), hvd.SyncBatchNorm(6), hvd.SyncBatchNorm(6, momentum=None))


STATIC_SCALE = o2(functools.partial(adam, fused=True), loss_scale=128)
STEPS = {
    "SGD": {},
    "Adam": {"make": adam},
    "kept gradients": {"to_none": False},
    "clipped": {"step": step_clipped},
    "LAMB": {"make": lamb},
    "sharded": {"make": adam, "wrap": sharded},
    "scattered": {"make": lamb, "wrap": sharded, "build": functools.partial(network, WIDE)},
    "O2, BF16": {"make": o2(adam, dtype=torch.bfloat16)},
    "O2, BF16, sharded": {"make": o2(lamb, dtype=torch.bfloat16), "wrap": sharded},
    "O2, static": {"make": STATIC_SCALE, "step": step_scaled},
    "O2, clipped": {"make": STATIC_SCALE, "step": step_scaled_and_clipped, "to_none": False},
    "SyncBatchNorm": {"build": with_batch_norm},
}


@contextlib.contextmanager
def no_host_waits():
    """The GPU is held meanwhile. The CPU's allocator knows no streams, so nothing may be freed."""
    engine, data_ptr, kept = current.job().engine, torch.Tensor.data_ptr, []

    def keeping(tensor):
        kept.append(tensor.untyped_storage())
        return data_ptr(tensor)

    engine.confirm()
    before = gpu.count("host_waits")
    gpu.set_stand_in(hold_ms=3000)
    try:
        with mock.patch.object(torch.Tensor, "data_ptr", keeping):
            yield
        assert gpu.count("host_waits") == before
    finally:
        gpu.set_stand_in(hold_ms=0)
        engine.confirm()


@pytest.mark.parametrize("name", STEPS)
def test_a_steady_step_never_waits_for_the_gpu(run, name):
    def work():
        take = steady_step(**STEPS[name])
        with devices.no_reads(), no_host_waits():
            take()

    run(work)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_steady_step_of_ddp_reads_nothing(run, backend):
    assert run(steady_reads, adam, Ddp, backend=backend) == [[], []]


@pytest.mark.parametrize("wrap", [distributed, sharded])
def test_an_overflow_is_skipped_without_a_read(run, wrap):
    def program(make):
        model = network()
        optimizer = wrap(make(model), model)
        with devices.reads() as found:
            for step in range(4):
                found.clear()
                optimizer.zero_grad()
                factor = 1e30 if (step % 3, hvd.rank()) == (0, 1) else 1
                step_scaled(optimizer, model, loss_of(model, step)(hvd.rank()) * factor)
        return len(found), optimizer.state_dict()

    def work():
        (reads, state), (usual, expected) = map(program, (STATIC_SCALE, o2(adam, loss_scale=128)))
        assert (reads, usual) == (0, 1) and state["state"][0]["step"] == 2
        for each in (state, expected):
            del each["param_groups"], each["mixed_precision"]["scales"]
        torch.testing.assert_close(state, expected, check_device=False)

    run(work)


@pytest.mark.parametrize("wrap", [distributed, Ddp])
def test_a_grad_scaler_and_a_fused_update_read_nothing(run, wrap):
    def with_scaler():
        scaler = torch.amp.GradScaler("cpu", 128)

        def step(optimizer, model, loss):
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

        with mock.patch.object(grad_scaling, "_is_followed", False):  # by jobs with residuals
            return steady_reads(functools.partial(adam, fused=True), wrap, step)

    assert run(with_scaler, backend="gloo" if wrap is Ddp else None) == [[], []]


def test_a_dynamic_scale_is_read_once(run):
    def with_scaler():
        scaler = torch.amp.GradScaler("cpu", 128)

        def step(optimizer, model, loss):
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

        with mock.patch.object(grad_scaling, "_is_followed", False):  # by jobs with residuals
            return steady_reads(o2(adam), step=step)

    for found in (*run(steady_reads, o2(adam), distributed, step_scaled), *run(with_scaler)):
        assert len(found) == 1, found


# The marks of what is not finite, and PowerSGD's two factors.
@pytest.mark.parametrize(
    ("name", "count"), [("accumulation", 1), ("downsampling", 1), ("PowerSGD", 3)]
)
def test_residuals_are_not_read_tensor_by_tensor(run, name, count):
    for found in run(steady_reads, **INEXACT[name]):
        assert len(found) == count, found


def test_the_nan_check_of_a_compressor_reads_once(run):
    wrap = functools.partial(distributed, compression=Halving)
    for found in run(steady_reads, sgd, wrap, **SETTINGS["NaN check"]):
        assert len(found) == 1, found
