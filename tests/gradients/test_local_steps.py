"""Local steps, against NumPy in float64 on a problem whose gradients it can write down."""

import copy
import time
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import perseus.torch.horovod as hvd
from perseus.errors import DivergenceError, NonFiniteGradientError, SettingsError
from perseus.torch.optim import ShardedOptimizer, mixed_precision, synchronize_weights
from support import gpu
from support.groups import run_in_group
from support.jobs import FOUR_RANKS, MPI_HOSTS, TCP_HOSTS, TWO_RANKS, on_hosts
from support.own_passes import HAS_SCALER
from support.reference import all_values, bits, values, widened

RATE, COUNT, TENSORS = 0.1, 100, 4
EXACT = {"PERSEUS_WIRE_BITS": "32", "PERSEUS_REPLICA_CHECK": "raise"}
FRAGMENTS = {"PERSEUS_LOCAL_STEPS": "8", "PERSEUS_ALLREDUCE_FUSION": "4"}
STRONG = {"PERSEUS_OUTER_LR": "0.7", "PERSEUS_OUTER_MOMENTUM": "0.9"}
PLAIN = {"PERSEUS_OUTER_LR": "1", "PERSEUS_OUTER_MOMENTUM": "0"}


class Bowl(nn.Module):
    """Each rank pulls the weights towards aims of its own."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(values(0, (TENSORS, COUNT), seed=999).clone().unbind())

    def forward(self, step):
        aims = values(hvd.rank(), (TENSORS, COUNT), seed=step)
        return (torch.stack(list(self.weights)) - aims).square().sum() / 2

    def found(self):
        return widened(torch.stack(list(self.weights)))


def reference(hosts, steps, cycle, fragments=1, delay=0, lr=1, momentum=0.5, skipped=()):
    """Each rank's weights, and the mean that `synchronize_weights` would then give."""
    hosts, shared = np.array(hosts), widened(values(0, (TENSORS, COUNT), seed=999))
    weights, velocity, due = np.stack([shared] * len(hosts)), np.zeros_like(shared), {}

    def outer_step(rows, snapshot):
        change = shared[rows] - snapshot.mean(0)
        velocity[rows] = momentum * velocity[rows] + change
        shared[rows] -= lr * (change + momentum * velocity[rows])
        weights[:, rows] += shared[rows] - snapshot

    for step in range(1, steps + 1):
        aims = all_values(len(hosts), (TENSORS, COUNT), seed=step - 1)
        for rank, host in enumerate(hosts):
            if (host, step - 1) not in skipped:
                weights[rank] -= RATE * (weights[rank] - aims[hosts == host].mean(0))
        if step in due:
            outer_step(*due.pop(step))
        for index, rows in enumerate(np.split(np.arange(TENSORS), fragments)):
            if step % cycle == (index + 1) * cycle // fragments % cycle:
                due[step + delay] = rows, weights[:, rows]
        if step in due:
            outer_step(*due.pop(step))
    own = weights.copy()
    for step in sorted(due):
        outer_step(*due[step])
    return own, weights.mean(0)


def wrapped(front_end):
    """The model, what is called, its optimizer, and what `synchronize_weights` takes."""
    model = Bowl()
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    if front_end == "DDP":
        ddp = nn.parallel.DistributedDataParallel(model)
        return model, ddp, optimizer, ddp
    wrap = ShardedOptimizer if front_end == "sharded" else hvd.DistributedOptimizer
    optimizer = wrap(optimizer, model.named_parameters())
    return model, model, optimizer, optimizer


def train(called, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        called(step).backward()
        optimizer.step()


def compare(hosts, front_end, tolerance=2e-5, **schedule):
    model, called, optimizer, owner = wrapped(front_end)
    train(called, optimizer, range(27))
    own, mean = reference(hosts, 27, **schedule)
    np.testing.assert_allclose(model.found(), own[hvd.rank()], 0, tolerance)
    apart = bits(torch.stack(list(model.weights)))
    synchronize_weights(owner)
    np.testing.assert_allclose(model.found(), mean, 0, tolerance)
    return apart, bits(torch.stack(list(model.weights)))


def assert_in_step(hosts, results):
    apart, together = zip(*results)
    assert len(set(together)) == 1
    assert len(set(zip(hosts, apart))) == len(set(apart)) == len(set(hosts))


OVERLAPPED = {"cycle": 8, "fragments": 4, "delay": 4}


@pytest.mark.parametrize(
    ("variables", "schedule"),
    [
        (FRAGMENTS, OVERLAPPED),
        ({"PERSEUS_LOCAL_STEPS": "5", **STRONG}, {"cycle": 5, "lr": 0.7, "momentum": 0.9}),
        ({"PERSEUS_LOCAL_STEPS": "5", **PLAIN}, {"cycle": 5, "lr": 1, "momentum": 0}),
        ({**FRAGMENTS, "PERSEUS_LOCAL_STEPS": "2"}, {"cycle": 2, "fragments": 2, "delay": 1}),
        ({**FRAGMENTS, "PERSEUS_OFFLINE_NEG": "1"}, OVERLAPPED),
    ],
    ids=["fragments", "whole", "plain local SGD", "short cycle", "replay"],
)
@pytest.mark.parametrize("shape", [TCP_HOSTS, MPI_HOSTS], ids=["TCP", "MPI"])
def test_it_equals_the_reference(pools, shape, variables, schedule):
    job, hosts = pools[shape].configure(**EXACT, **variables), shape.host_of_rank
    assert_in_step(hosts, job.run(compare, hosts, "Horovod", **schedule))


def test_a_sharded_optimizer(pools):
    job, hosts = pools[TCP_HOSTS].configure(**EXACT, **FRAGMENTS), TCP_HOSTS.host_of_rank
    assert_in_step(hosts, job.run(compare, hosts, "sharded", **OVERLAPPED))


@pytest.mark.parametrize(
    "backend", ["gloo", pytest.param("perseus", marks=pytest.mark.recent_torch)]
)
def test_ddp(pools, backend):
    hosts, job = TCP_HOSTS.host_of_rank, pools[TCP_HOSTS].configure()
    results = run_in_group(
        job, backend, lambda: compare(hosts, "DDP", **OVERLAPPED), **EXACT, **FRAGMENTS
    )
    assert_in_step(hosts, results)


def test_on_GPUs(pools):
    hosts = [0, 0, 1, 2]
    job = pools[FOUR_RANKS].configure(**EXACT, **FRAGMENTS, **gpu.variables(hosts=hosts))
    assert_in_step(hosts, job.run(compare, hosts, "Horovod", **OVERLAPPED))


@pytest.mark.parametrize(
    ("variables", "tolerance"),
    [
        ({}, 0.01),
        ({"PERSEUS_WIRE_BITS": "auto"}, 0.1),
        ({"PERSEUS_WIRE_BITS": "4"}, 1.5),
        ({"PERSEUS_ALLREDUCE_DTYPE": "2"}, 0.01),
        ({"PERSEUS_ALLREDUCE_GRADIENT_SCALE": "auto"}, 0.01),
    ],
    ids=str,
)
def test_in_any_wire_format(pools, variables, tolerance):
    hosts = TCP_HOSTS.host_of_rank
    job = pools[TCP_HOSTS].configure(PERSEUS_REPLICA_CHECK="raise", **FRAGMENTS, **variables)
    assert_in_step(hosts, job.run(compare, hosts, "Horovod", tolerance, **OVERLAPPED))
    with pytest.raises(AssertionError):
        np.testing.assert_allclose(*job.run(_found_and_expected, hosts)[0], 0, tolerance / 100)


def _found_and_expected(hosts):
    model, called, optimizer, _ = wrapped("Horovod")
    train(called, optimizer, range(27))
    return model.found(), reference(hosts, 27, **OVERLAPPED)[0][hvd.rank()]


def test_between_exchanges_a_host_needs_no_network(pools, get_network):
    def prepare():
        hvd.bowl = wrapped("Horovod")
        train(*hvd.bowl[1:3], range(60))  # beyond tuning

    def go_on():
        for step in range(20):
            time.sleep(0.1 * (step < 4 and step % 2 == hvd.local_rank()))  # the others wait
            train(*hvd.bowl[1:3], [step])
        del hvd.bowl

    job = pools[MPI_HOSTS].configure(PERSEUS_LOCAL_STEPS="100")
    job.run(prepare)
    with get_network().hosts[1].cut_off():
        job.collect(job.start([2, 3, 4], go_on), seconds=20)
    job.collect(job.start([0, 1], go_on))


@pytest.mark.parametrize("how", ["NaN check", *["GradScaler", "GradScaler, DDP"] * HAS_SCALER])
def test_a_step_that_one_host_skips_counts(pools, how):
    hosts, skipped = TCP_HOSTS.host_of_rank, {(0, 0), (0, 4), (1, 9)}

    def run():
        model, called, optimizer, _ = wrapped("DDP" if "DDP" in how else "Horovod")
        scaler = torch.amp.GradScaler("cpu") if "GradScaler" in how else None
        for step in range(12):
            is_bad = (hosts[hvd.rank()], step) in skipped
            optimizer.zero_grad()
            loss = called(step) * (np.inf if is_bad and hvd.local_rank() == 0 else 1)
            (scaler.scale(loss) if scaler else loss).backward()
            if scaler:
                scaler.step(optimizer)
                scaler.update()
            elif is_bad:
                with pytest.raises(NonFiniteGradientError):
                    optimizer.step()
            else:
                optimizer.step()
            hvd.barrier()  # at which a host that lagged would keep the others waiting for ever
        own, _ = reference(hosts, 12, cycle=5, skipped=skipped)
        np.testing.assert_allclose(model.found(), own[hvd.rank()], 0, 2e-5)

    variables = {**EXACT, "PERSEUS_LOCAL_STEPS": "5", "PERSEUS_ALLREDUCE_NANCHECK": "1"}
    job = pools[TCP_HOSTS].configure(**variables)
    run_in_group(job, "gloo", run, **variables) if "DDP" in how else job.run(run)


@pytest.mark.parametrize("mode", ["raise", "warn", "repair"])
def test_the_replica_check_sees_hosts_that_began_apart(pools, mode):
    def run():
        model, called, optimizer, _ = wrapped("Horovod")
        model.weights[1].data.add_(hvd.rank() == 3)
        if mode == "raise":
            with pytest.raises(DivergenceError, match=r"on rank 3, 'weights\.1' differs"):
                train(called, optimizer, range(5))
            return None
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            train(called, optimizer, range(15))
        assert sum("diverged" in str(each.message) for each in caught) == (hvd.rank() == 0)
        return bits(model.weights[1])

    job = pools[TCP_HOSTS].configure(PERSEUS_LOCAL_STEPS="5", PERSEUS_REPLICA_CHECK=mode)
    assert len(set(job.run(run))) == (2 if mode == "warn" else 1)


def test_synchronizing_before_the_first_step_gives_all_one_start(pools):
    def run():
        model, called, optimizer, owner = wrapped("Horovod")
        model.weights[0].data.add_(hvd.rank() - 1.5)
        synchronize_weights(owner)
        train(called, optimizer, range(15))
        own, _ = reference(TCP_HOSTS.host_of_rank, 15, **OVERLAPPED)
        np.testing.assert_allclose(model.found(), own[hvd.rank()], 0, 2e-5)

    pools[TCP_HOSTS].configure(**EXACT, **FRAGMENTS).run(run)


def stand_still(called, optimizer, steps):
    optimizer.param_groups[0]["lr"] = 0
    train(called, optimizer, range(steps))


@pytest.mark.parametrize("how", ["on all ranks", "after a NaN", "on rank 0, and broadcast"])
def test_weights_that_are_loaded_stay(pools, how):
    def run():
        model, called, optimizer, _ = wrapped("Horovod")
        train(called, optimizer, range(9))
        if how == "after a NaN":
            model.weights[hvd.rank()].data.fill_(np.nan)
        train(called, optimizer, range(12))  # which leaves an exchange under way
        if hvd.rank() == 0 or "rank 0" not in how:
            model.load_state_dict(Bowl().state_dict())
        if "rank 0" in how:
            hvd.broadcast_parameters(model.state_dict(), 0)
        stand_still(called, optimizer, 30)
        np.testing.assert_allclose(model.found(), Bowl().found(), 0, 1e-6)

    pools[TCP_HOSTS].configure(PERSEUS_WIRE_BITS="4", **FRAGMENTS).run(run)


def test_a_rank_that_swaps_its_weights_by_itself_stays_in_step_with_its_host(pools):
    def run():
        model, called, optimizer, _ = wrapped("Horovod")
        for step in range(12):
            train(called, optimizer, [step])
            if hvd.rank() == 0:
                model.load_state_dict(copy.deepcopy(model.state_dict()))
        return bits(torch.stack(list(model.weights)))

    results = pools[TCP_HOSTS].configure(**EXACT, **FRAGMENTS).run(run)
    assert results[0] == results[2]


def test_a_frozen_parameter_comes_to_rest(pools):
    def run():
        model, called, optimizer, owner = wrapped("Horovod")
        train(called, optimizer, range(19))
        synchronize_weights(owner)
        before = bits(model.weights[1].requires_grad_(False))
        train(called, optimizer, range(20))
        assert bits(model.weights[1]) == before
        model.weights[1].requires_grad_(True)
        train(called, optimizer, range(20))  # the replica check would raise

    pools[TCP_HOSTS].configure(**EXACT, **FRAGMENTS).run(run)


def test_master_weights_keep_updates_that_16_bits_would_lose(pools):
    def run():
        model = nn.Linear(4, 1, bias=False)
        nn.init.ones_(model.weight)
        plain = torch.optim.SGD(model.parameters(), lr=2.0**-12)
        model, plain = mixed_precision(model, plain, dtype=torch.bfloat16, loss_scale=1)
        optimizer = hvd.DistributedOptimizer(plain, model.named_parameters())
        for _ in range(64):
            optimizer.zero_grad()
            model(torch.full((1, 4), 1.0 + 2 * hvd.rank())).sum().backward()
            optimizer.step()
        assert (model.weight == 1 - 64 * 2 * 2.0**-12).all()

    shape, variables = on_hosts(0, 1)
    pools[shape].configure(PERSEUS_LOCAL_STEPS="2", **PLAIN, **variables).run(run)


@pytest.mark.parametrize("variables", [FRAGMENTS, {"PERSEUS_LOCAL_STEPS": "5"}], ids=str)
def test_a_host_whose_program_skips_steps_catches_up(pools, variables):
    def run():
        model, called, optimizer, owner = wrapped("Horovod")
        for step in range(30):
            if not (hvd.rank() in (0, 2) and step in (3, 4, 5, 6, 17)):
                train(called, optimizer, [step])
            hvd.barrier()
        synchronize_weights(owner)
        assert np.abs(model.found()).max() < 2
        return bits(torch.stack(list(model.weights)))

    job = pools[TCP_HOSTS].configure(**EXACT, **variables)
    assert len({*job.run(run), *job.run(run)}) == 1


@pytest.mark.parametrize("ending", ["join", "synchronize_weights"])
def test_hosts_that_have_made_unequally_many_steps_meet_again(pools, ending):
    def run():
        model, called, optimizer, owner = wrapped("Horovod")
        steps = [4, 21, 9, 0] if ending == "join" else [3, 21, 3, 10]
        train(called, optimizer, range(steps[hvd.rank()]))
        if ending == "join":
            hvd.broadcast_parameters(model.state_dict(), hvd.join())
        else:
            synchronize_weights(owner)
        train(called, optimizer, range(20))  # the replica check would raise
        synchronize_weights(owner)
        assert np.abs(model.found()).max() < 2
        return bits(torch.stack(list(model.weights)))

    assert len(set(pools[TCP_HOSTS].configure(**EXACT, **FRAGMENTS).run(run))) == 1


def test_two_optimizers_with_the_same_names(pools):
    def run():
        pair = [wrapped("Horovod") for _ in range(2)]
        for step in range(11):
            for _, called, optimizer, _ in pair:
                train(called, optimizer, [step])
        own, _ = reference(TCP_HOSTS.host_of_rank, 11, **OVERLAPPED)
        for model, *_ in pair:
            np.testing.assert_allclose(model.found(), own[hvd.rank()], 0, 2e-5)

    pools[TCP_HOSTS].configure(**EXACT, **FRAGMENTS).run(run)


def test_one_host_trains_as_usual(pools):
    job = pools[TWO_RANKS].configure(**FRAGMENTS)
    results = job.run(compare, (0, 0), "Horovod", cycle=1000)
    assert len(set(results)) == 1


def test_what_cannot_go_with_it_is_refused(pools):
    def refuse():
        for options in (
            {"op": hvd.Adasum},
            {"op": hvd.Sum},
            {"compression": hvd.compression.Compressor},
        ):
            with pytest.raises(SettingsError, match="PERSEUS_LOCAL_STEPS"):
                hvd.DistributedOptimizer(torch.optim.SGD(Bowl().parameters(), lr=1), **options)

    def step_by_hand():
        ddp = nn.parallel.DistributedDataParallel(Bowl())
        with pytest.raises(SettingsError, match=r"needs a torch\.optim optimizer"):
            for step in range(2):
                ddp(step).backward()
                ddp.module.weights[0].data.add_(1)

    shape, variables = on_hosts(0, 1)
    pools[shape].configure(**FRAGMENTS, **variables).run(refuse)
    run_in_group(pools[TCP_HOSTS].configure(), "gloo", step_by_hand, **FRAGMENTS)


def test_an_elastic_state_goes_back_and_pools_the_hosts_progress(pools):
    def run():
        model, called, optimizer, _ = wrapped("Horovod")
        state = hvd.elastic.TorchState(model, optimizer)
        train(called, optimizer, range(7))
        state.commit()
        train(called, optimizer, range(7, 16))
        state.restore()
        train(called, optimizer, range(7, 13))
        own, _ = reference(TCP_HOSTS.host_of_rank, 13, cycle=5)
        np.testing.assert_allclose(model.found(), own[hvd.rank()], 0, 2e-5)
        if hvd.rank() == 3:  # as a newcomer
            model, called, optimizer, _ = wrapped("Horovod")
            state = hvd.elastic.TorchState(model, optimizer)
        state.sync()
        np.testing.assert_allclose(model.found(), own[:3].mean(0), 0, 2e-5)
        train(called, optimizer, range(13, 15))
        return bits(torch.stack(list(model.weights)))

    assert len(set(pools[TCP_HOSTS].configure(**EXACT, PERSEUS_LOCAL_STEPS="5").run(run))) == 1
