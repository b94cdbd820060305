"""Strategy, and AIAK_FUSED_OPTIMIZER."""

import dataclasses
import enum
import pickle

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import perseus
import perseus.torch.horovod as hvd
from perseus import settings
from perseus.errors import SettingsError
from perseus.torch.optim import Half, Mode, ShardedOptimizer, Strategy, Wire
from support import ddp_programs
from support.feed import Feed, assert_all_close, gradients_at
from support.groups import run_in_group
from support.jobs import TWO_RANKS
from support.pool import environment
from support.training import OneProcess, loss_of, network


def test_it_checks_and_converts_what_it_is_given():
    strategy = perseus.Strategy(wire="fp16", half=Half.BF16, lanes=2, mode=0, gradient_scale="auto")
    assert (strategy.wire, strategy.mode, strategy.downsampling) == (Wire.FP16, Mode.FLAT, 1)
    changed = dataclasses.replace(pickle.loads(pickle.dumps(strategy)), lanes=4, nan_check=True)
    assert set(changed.given) == {"wire", "half", "lanes", "mode", "gradient_scale", "nan_check"}
    for options, words in (
        ({"lanes": 13}, "Strategy's lanes is '13'; it accepts a whole number from 1 to 12"),
        ({"wire": "fp8"}, "Strategy's wire is one of fp16, uncompressed, mixed"),
        ({"power_sgd": 1, "downsampling": 2}, "power_sgd=1 cannot go with Strategy's downsampling"),
        ({"use_ddp_launcher": False}, "cannot set use_ddp_launcher"),
    ):
        with pytest.raises(SettingsError, match=words):
            Strategy(**options)
    with pytest.raises(TypeError, match="streams"):
        Strategy(streams=2)


@pytest.mark.parametrize("field", settings.FIELDS)
def test_spelling_out_a_default_changes_nothing(field):
    default = settings.FIELDS[field].default
    pins = field in ("wire", "wire_bits", "lanes", "mode")
    spellings = [default, *([default.name.lower()] if isinstance(default, enum.Enum) else [])]
    for others in ({}, {"lanes": 2}, {"half": "bf16"}, {"no_lane_tuning": True}):
        left_out = Strategy(**{name: value for name, value in others.items() if name != field})
        for value in [None] if pins else [None, *spellings]:
            for found in (
                Strategy(**{**others, field: value}),
                dataclasses.replace(Strategy(**others), **{field: value}),
            ):
                assert (found, found.given) == (left_out, left_out.given)
    for value in spellings if pins else []:
        assert set(dataclasses.replace(Strategy(**{field: value})).given) == {field}


@pytest.mark.parametrize("field", ["wire", "half", "mode", "power_sgd", "replica_check"])
def test_an_enumeration_takes_each_member_and_its_name(field):
    for member in type(settings.FIELDS[field].default):
        for value in (member, member.name.lower()):
            assert getattr(Strategy(**{field: value}), field) is member


def test_bf16_also_chooses_the_wire_unless_that_is_given():
    strategy = Strategy(half="bf16")
    assert (strategy.wire, strategy.half) == (Wire.FP16, Half.BF16)
    assert dataclasses.replace(strategy, wire=Wire.MIXED).wire is Wire.MIXED


@pytest.fixture
def job(pools):
    job = pools[TWO_RANKS].configure()
    yield job
    job.forget_job()
    if job.is_usable:
        job.run(lambda: Strategy().apply())


def test_a_variable_wins_and_the_first_line_says_so(job):
    def train():
        strategy = Strategy(accumulated_steps=2, lanes=2, wire=Wire.FP16)
        with pytest.raises(ValueError, match="the job is running"):
            hvd.init(strategy=strategy)
        hvd.shutdown()
        with environment({"AIAK_FP16_COMPRESSION": "0"}):
            hvd.init(strategy=strategy)
        feed = Feed([(3,)])
        feed.train(range(3))
        assert_all_close(
            feed.applied, [sum(gradients_at(n, [(3,)])[0].mean(0) for n in (0, 1)) / 2]
        )

    printed = job.printed_by(job.run, train)
    assert "2 lanes; wire format FP32; an update every 2 steps" in printed
    assert "overruled: Strategy's wire" in printed


def test_it_steers_ddp_and_ranks_must_agree(job):
    def train():
        Strategy(lanes=1 + hvd.rank()).apply()
        with pytest.raises(SettingsError, match="must be the same on all ranks"):
            DistributedDataParallel(network())
        Strategy(accumulated_steps=2).apply()
        weights = ddp_programs.train(DistributedDataParallel(network()), [0])[0]
        torch.testing.assert_close(list(weights.values()), list(network().parameters()))

    run_in_group(job, "gloo", train)


@pytest.mark.parametrize("wrapper", ["2 ranks", "sharded", "DDP"])
@pytest.mark.parametrize("name", ["SGD", "AdamW", "RMSprop"])
def test_the_fused_update_gives_the_plain_ones_weights_and_checkpoint(pools, name, wrapper):
    def train(is_distributed):
        model = network().double()
        options = {"momentum": 0.9} if name == "SGD" else {}
        optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.01, **options)
        module, side = model, OneProcess()
        if is_distributed and wrapper == "DDP":
            module = DistributedDataParallel(model)
        elif is_distributed:
            optimizer = (ShardedOptimizer if wrapper == "sharded" else hvd.DistributedOptimizer)(
                optimizer
            )
        with torch.profiler.profile() as profile:
            for step in range(3):
                optimizer.zero_grad()
                loss = loss_of(module, step, 6, torch.float64)
                (loss(hvd.rank()) if is_distributed else side.mean(loss)).backward()
                optimizer.step()
        calls = " ".join({event.name for event in profile.events()})
        return model.state_dict(), optimizer.state_dict(), calls

    def compare():
        *found, calls = train(True)
        *expected, plain_calls = train(False)
        is_fused = name != "RMSprop" and torch.__version__ >= "2.4"
        assert ("_fused_" if is_fused else "_foreach_") in calls
        assert "_fused_" not in plain_calls and "_foreach_" not in plain_calls
        assert found[1].pop("param_groups") == expected[1].pop("param_groups")
        torch.testing.assert_close(found, expected)

    variables = {"AIAK_FUSED_OPTIMIZER": "1"}
    run_in_group(pools[TWO_RANKS].configure(**variables), "gloo", compare, **variables)


def test_the_fused_update_trains_a_16_bit_model(pools):
    def train():
        feed = Feed([(100,)], torch.bfloat16)
        feed.train([0])
        assert_all_close(feed.applied, [gradients_at(0, [(100,)])[0].mean(0)], 0.02)

    pools[TWO_RANKS].configure(AIAK_FUSED_OPTIMIZER="1").run(train)
