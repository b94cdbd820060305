"""What an earlier release wrote still opens and trains on, and its public names still hold."""

import pickle
import random

import numpy as np
import pytest
import torch

import perseus
import perseus.torch.horovod as hvd
from perseus.torch.optim import LAMB, Half, Mode, PowerSgd, Wire
from support import public_names, stored
from support.jobs import ONE_RANK, THREE_RANKS
from support.pool import on_every_rank
from support.reference import widened

pytestmark = pytest.mark.oldest

ALL_STEPS = [*stored.STEPS_BEFORE, *stored.STEPS_AFTER]
# FP16 keeps the 1 alone. BF16 also loses the 2**-9, at any scale.
FINE_VALUE = 1 + 2**-9 + 2**-14


@pytest.fixture
def job(pools):
    return pools[THREE_RANKS].configure()


def load(name):
    return torch.load(stored.FOLDER / name, weights_only=False)


def sgd(weight, gradients, momentum=0.5):
    velocity = 0
    for gradient in gradients:
        velocity = momentum * velocity + gradient
        weight = weight - 0.1 * velocity
    return weight


def adams_updates(gradients):
    mean = square = 0
    for count, gradient in enumerate(gradients, 1):
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        yield mean / (1 - 0.9**count) / (np.sqrt(square / (1 - 0.999**count)) + 1e-8)


def adam(weight, gradients):
    return weight - 0.01 * sum(adams_updates(gradients))


def lamb(weight, gradients):
    for update in adams_updates(gradients):
        update = update + 0.1 * weight
        weight = weight - 0.01 * update * np.linalg.norm(weight) / np.linalg.norm(update)
    return weight


def mean(everyone, step):
    return everyone.mean(0)


def adasum(everyone, step):
    def pair(a, b):
        dot = (a * b).sum()
        return (1 - dot / (2 * (a * a).sum())) * a + (1 - dot / (2 * (b * b).sum())) * b

    return pair(pair(*everyone[:2]), everyone[2])


def mean_of_the_pair(everyone, step):
    """Rank 1 goes on from the pair's weights, alone."""
    is_alone = hvd.rank() not in stored.PAIR and step in stored.STEPS_AFTER
    return everyone[hvd.rank()] if is_alone else everyone[stored.PAIR].mean(0)


def assert_trained(weights, rule, reduce=mean, steps=ALL_STEPS, tolerance=1e-6):
    """As if the run had never been interrupted."""
    assert len(weights) == len(stored.SHAPES)
    for index, (found, first) in enumerate(zip(weights, stored.first_weights())):
        gradients = [
            reduce(np.stack([widened(stored.gradients(r, step)[index]) for r in range(3)]), step)
            for step in steps
        ]
        np.testing.assert_allclose(widened(found), rule(widened(first), gradients), 0, tolerance)


def as_it_arrives(optimizer):
    weight = optimizer.param_groups[0]["params"][0]
    optimizer.zero_grad()
    (weight * FINE_VALUE).sum().backward()
    optimizer.synchronize()
    return weight.grad[0, 0].item()


DEFAULTS = {
    "op": hvd.Average,
    "backward_passes_per_step": 1,
    "gradient_predivide_factor": 1,
    "sparse_as_dense": False,
    "_compression": hvd.Compression.none,
}
# The options that differ from the defaults, the update rule, and how the ranks are combined.
WHOLE = {
    "default": ({}, sgd, mean),
    "sum": ({"op": hvd.Sum, "backward_passes_per_step": 2}, sgd, lambda g, _: 2 * g.sum(0)),
    "predivide": (
        {"gradient_predivide_factor": 4, "backward_passes_per_step": 3},
        sgd,
        lambda g, _: 3 * g.mean(0),
    ),
    "fp16": ({"_compression": hvd.Compression.fp16}, sgd, mean),
    "adasum": ({"op": hvd.Adasum}, lambda *both: sgd(*both, momentum=0), adasum),
    "sparse-as-dense": ({"sparse_as_dense": True}, sgd, mean),
    "process-set": ({}, sgd, mean_of_the_pair),
    "lamb": ({}, lamb, mean),
}


@pytest.mark.parametrize("name", WHOLE)
@on_every_rank
def test_a_whole_optimizer(name):
    options, rule, reduce = WHOLE[name]
    pair = hvd.add_process_set(stored.PAIR)
    optimizer = load(f"optimizer-{name}.pt")
    assert isinstance(optimizer, LAMB if name == "lamb" else torch.optim.SGD)
    assert {key: getattr(optimizer, key) for key in DEFAULTS} == {**DEFAULTS, **options}
    assert list(optimizer.process_set.ranks) == (stored.PAIR if "set" in name else [0, 1, 2])
    assert sorted(optimizer._parameter_names.values()) == ["bias", "table"]
    passes = optimizer.backward_passes_per_step
    stored.train(optimizer, stored.STEPS_AFTER, passes, optimizer.sparse_as_dense)
    weights = optimizer.param_groups[0]["params"]
    assert_trained(weights, rule, reduce, tolerance=1e-4 if name == "fp16" else 1e-6)
    hvd.remove_process_set(pair)


@on_every_rank
def test_only_the_optimizer_with_compression_rounds():
    assert as_it_arrives(load("optimizer-default.pt")) == pytest.approx(FINE_VALUE, abs=1e-6)
    assert 1e-5 < abs(as_it_arrives(load("optimizer-fp16.pt")) - FINE_VALUE) < 1e-3


@pytest.mark.parametrize("shards", [False, True], ids=["into a whole one", "into a sharded one"])
@pytest.mark.parametrize("name", stored.STATES)
@on_every_rank
def test_a_state_dict(name, shards):
    (make, _, is_o2), saved = stored.STATES[name], load(f"state-{name}.pt")
    model, optimizer = stored.build(make, shards, is_o2, loss_scale=2**12)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    stored.train(optimizer, stored.STEPS_AFTER)
    rule = lamb if make is stored.lamb else adam
    assert_trained(list(model.parameters()), rule, tolerance=2e-3 if is_o2 else 1e-6)
    if is_o2:
        assert optimizer.scale_loss(torch.ones(())) == 64
        masters = optimizer.state_dict()["mixed_precision"]["weights"]
        assert_trained([masters[0], masters[1]], rule, tolerance=2e-5)


@on_every_rank
def test_a_sampler_goes_on_in_the_middle_of_its_epoch():
    sampler, order = hvd.elastic.ElasticSampler(range(30), seed=5), list(range(30))
    sampler.load_state_dict(load("state-sampler.pt"))
    sampler.set_epoch(2)
    random.Random(5 + 2).shuffle(order)  # as Horovod does
    assert list(sampler) == order[12:][hvd.rank() :: 3]


STRATEGIES = {
    "empty": {"wire": Wire.MIXED, "half": Half.FP16, "accumulated_steps": 1},
    "fp16": {"half": Half.FP16},
    "bf16": {"half": Half.BF16},
    "many": {
        "wire": Wire.UNCOMPRESSED,
        "gradient_scale": "auto",
        "nan_check": True,
        "lanes": 2,
        "bucket_count": 2,
        "mode": Mode.FLAT,
        "accumulated_steps": 2,
        "power_sgd": PowerSgd.BATCHED,
        "power_sgd_rank": 3,
        "power_sgd_start": 50,
        "tunes": False,
        "timeout": 45,
        "perf_check_steps": 500,
    },
}


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_strategy(job, name):
    def train():
        strategy = pickle.loads((stored.FOLDER / f"strategy-{name}.pickle").read_bytes())
        assert {key: getattr(strategy, key) for key in STRATEGIES[name]} == STRATEGIES[name]
        hvd.shutdown()
        hvd.init(strategy=strategy)
        perseus.Strategy().apply()  # for the pool's later jobs
        model, optimizer = stored.build(stored.sgd)
        stored.train(optimizer, ALL_STEPS)

        def in_twos(weight, gradients):
            return sgd(weight, [sum(gradients[:2]) / 2, sum(gradients[2:]) / 2])

        tolerance = {"fp16": 1e-4, "bf16": 1e-3}.get(name, 1e-6)
        rule = in_twos if name == "many" else sgd
        assert_trained(list(model.parameters()), rule, tolerance=tolerance)
        if name == "bf16":
            assert as_it_arrives(optimizer) == 1

    job.forget_job()
    job.run(train)


def released(first_letters):
    lines = (stored.FOLDER / "public-names.txt").read_text().splitlines()
    found = dict(line.split(" ", 1) for line in lines if line[0] in first_letters)
    assert found
    return found


def test_public_names_keep_their_signatures(pools):
    def broken():
        roots, found = public_names.roots(), []
        for name, promise in released("hops").items():
            try:
                now = public_names.describe(roots, name)
            except AttributeError as error:
                found.append(f"{name}: {error}")
                continue
            if not public_names.is_compatible(promise, now):
                found.append(f"{name}: was {promise}, now {now}")
        return found

    assert pools[ONE_RANK].configure().run(broken) == [[]]


def test_a_strategy_takes_each_of_its_fields():
    for name in released("s"):
        owner, _, field = name.partition(".")
        if owner == "strategy":
            default = getattr(perseus.Strategy(), field)
            assert getattr(perseus.Strategy(**{field: default}), field) == default


def test_variables_are_still_read(pools, tmp_path):
    def describe(names):
        found = {name: public_names.describe_variable(name[1:], tmp_path / "x") for name in names}
        hvd.shutdown()
        return found

    job, expected = pools[ONE_RANK].configure(), {**released("$"), "$PERSEUS_NO_SUCH": "unknown"}
    job.forget_job()
    assert job.run(describe, list(expected)) == [expected]


def test_perseusrun_keeps_its_flags():
    expected, found = released("-"), public_names.flags()
    assert {flag: found.get(flag) for flag in expected} == expected


@pytest.mark.parametrize(
    ("now", "is_compatible"),
    [
        ("(a, b=1, c=2, *, d=3, e=4)", True),
        ("(a=0, b=1, d=3)", True),
        ("(a, c=2, b=1, *, d=3)", False),
        ("(a, b=2, *, d=3)", False),
        ("(a, b, *, d=3)", False),
        ("(a, b=1, *, d=3, e)", False),
        ("(a, b=1)", False),
        ("exists", False),
    ],
)
def test_which_signatures_count_as_compatible(now, is_compatible):
    assert public_names.is_compatible("(a, b=1, *, d=3)", now) == is_compatible
