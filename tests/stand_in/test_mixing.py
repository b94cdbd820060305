"""No code mixes host and device memory."""

import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as Ddp

import perseus.torch.horovod as hvd
from stand_in.kept_apart import (
    BACKENDS,
    INEXACT,
    SETTINGS,
    WIDE,
    Halving,
    adam,
    distributed,
    is_on_gpu,
    lamb,
    on_host,
    runner,
    sharded,
)
from support import ddp_programs, devices, gpu
from support.groups import HAS_BACKEND
from support.reference import values
from support.training import OneOfTheRanks, OneProcess, loss_of, network, sgd, train

# An old torch has no fused update or GradScaler for the CPU.
__test__ = HAS_BACKEND
pytestmark = pytest.mark.gpu
run = pytest.fixture(runner, name="run")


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


def places_of(model, optimizer):
    state = [each for p in model.parameters() for each in optimizer.state[p].values()]
    return [is_on_gpu(each) for each in (*model.parameters(), *filter(torch.is_tensor, state))]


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
