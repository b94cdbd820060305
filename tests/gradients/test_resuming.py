"""A run that is saved and resumed gives the bits of an unbroken one."""

import io

import numpy as np
import pytest
import torch
from torch import nn

import perseus.torch.horovod as hvd
from perseus.errors import HorovodInternalError
from perseus.torch.optim import (
    ShardedOptimizer,
    load_wire_state_dict,
    synchronize_weights,
    wire_state_dict,
)
from support import gpu
from support.feed import Feed, assert_all_close, gradients_at
from support.groups import run_in_group
from support.jobs import TCP_HOSTS, THREE_RANKS, TWO_RANKS, on_hosts
from support.processes import TESTS
from support.reference import bits
from support.training import loss_of, network

WIDTH = 40
POWER_SGD = {"AIAK_POWERSGD_COMPRESSION": "1", "AIAK_START_COMPRESS_ITER": "2"}
LOCAL = {"PERSEUS_LOCAL_STEPS": "8", "PERSEUS_ALLREDUCE_FUSION": "3", "PERSEUS_WIRE_BITS": "4"}
SETTINGS = {
    "default": {},
    "FP32": {"PERSEUS_WIRE_BITS": "32"},
    "8 bits": {"PERSEUS_WIRE_BITS": "8"},
    "4 bits": {"PERSEUS_WIRE_BITS": "4"},
    "auto": {"PERSEUS_WIRE_BITS": "auto"},
    "automatic scale": {"PERSEUS_ALLREDUCE_GRADIENT_SCALE": "auto"},
    "accumulation": {"PERSEUS_ACCUMULATE_N_STEPS": "4", "PERSEUS_WIRE_BITS": "8"},
    "downsampling": {"PERSEUS_DOWNSAMPLE_N_ELEMENTS": "4", "PERSEUS_GRADIENT_MOMENTUM": "0.9"},
    "PowerSGD": POWER_SGD,
    "batched PowerSGD": {**POWER_SGD, "AIAK_POWERSGD_COMPRESSION": "2"},
    "local steps": LOCAL,
}


class Run:
    def __init__(self, front_end):
        self.model = self.called = network(WIDTH)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01)
        if front_end == "DDP":
            ddp = nn.parallel.DistributedDataParallel(self.model, bucket_cap_mb=0.005)
            self.owner = self.called = ddp
        else:
            wrap = ShardedOptimizer if front_end == "sharded" else hvd.DistributedOptimizer
            self.owner = self.optimizer = wrap(self.optimizer, self.model.named_parameters())

    def train(self, steps):
        for step in steps:
            self.optimizer.zero_grad()
            loss_of(self.called, step, WIDTH)(hvd.rank()).backward()
            self.optimizer.step()
        return b"".join(map(bits, self.model.parameters()))

    def save(self):
        parts = self.model.state_dict(), self.optimizer.state_dict(), wire_state_dict(self.owner)
        torch.save(parts, file := io.BytesIO())
        return file.getvalue()

    def load(self, saved, with_wire=True):
        model, optimizer, wire = torch.load(io.BytesIO(saved), weights_only=True)
        self.model.load_state_dict(model)
        self.optimizer.load_state_dict(optimizer)
        if with_wire:
            load_wire_state_dict(self.owner, wire)
        return self


def resume_in_the_middle(front_end, has_state):
    """Under local steps, an exchange is under way after step 10."""
    unbroken = Run(front_end)
    unbroken.train(range(10))
    saved = unbroken.save()
    expected = unbroken.train(range(10, 20))
    assert Run(front_end).load(saved).train(range(10, 20)) == expected
    assert unbroken.load(saved).train(range(10, 20)) == expected
    if has_state is not None:
        same = Run(front_end).load(saved, with_wire=False).train(range(10, 20)) == expected
        assert same != has_state


def has_state(name):
    return None if name == "auto" else name not in ("default", "FP32")


@pytest.mark.parametrize("name", SETTINGS)
def test_an_optimizer(pools, name):
    job = pools[TCP_HOSTS].configure(**SETTINGS[name])
    job.run(resume_in_the_middle, "Horovod", has_state(name))


@pytest.mark.parametrize("name", ["4 bits", "accumulation", "batched PowerSGD", "local steps"])
def test_ddp(pools, name):
    def run():
        resume_in_the_middle("DDP", has_state=True)

    run_in_group(pools[TCP_HOSTS].configure(), "gloo", run, **SETTINGS[name])


@pytest.mark.parametrize("name", ["4 bits", "local steps"])
def test_a_sharded_optimizer(pools, name):
    pools[TCP_HOSTS].configure(**SETTINGS[name]).run(resume_in_the_middle, "sharded", True)


@pytest.mark.parametrize("name", ["4 bits", "PowerSGD", "local steps"])
def test_on_GPUs(pools, name):
    job = pools[TWO_RANKS].configure(**SETTINGS[name], **gpu.variables(hosts=[0, 1]))
    job.run(resume_in_the_middle, "Horovod", True)


def test_saving_changes_nothing_and_the_optimizers_own_state_stays_plain(pools):
    def run():
        saving = Run("Horovod")
        for step in range(12):
            found = saving.train([step])
            saving.save()
        assert found == Run("Horovod").train(range(12))
        assert saving.optimizer.state_dict().keys() == {"state", "param_groups"}

    pools[TCP_HOSTS].configure(**LOCAL).run(run)


SHAPES = [(40,), (3, 5)]
KEEPING = {"PERSEUS_DOWNSAMPLE_N_ELEMENTS": "3", "PERSEUS_ACCUMULATE_N_STEPS": "2"}


def save_after_five_steps():
    feed = Feed(SHAPES)
    feed.train(range(5))
    means = [[x.mean(0) for x in gradients_at(step, SHAPES)] for step in range(5)]
    owed = [sum(each) / 2 - applied for each, applied in zip(zip(*means), feed.applied)]
    return wire_state_dict(feed.optimizer), owed


def load_and_drain(states, owed):
    feed = Feed(SHAPES)
    load_wire_state_dict(feed.optimizer, states)
    for _ in range(5):
        feed.step([np.zeros((hvd.size(), *shape)) for shape in SHAPES])
    assert_all_close(feed.applied, owed)


@pytest.mark.parametrize(("before", "after"), [(THREE_RANKS, TWO_RANKS), (TWO_RANKS, THREE_RANKS)])
def test_at_another_size_all_that_was_waiting_arrives(pools, before, after):
    states, owed = zip(*pools[before].configure(**KEEPING).run(save_after_five_steps))
    pools[after].configure(**KEEPING).run(load_and_drain, states, owed[0])


def test_a_state_of_format_1_loads(pools):
    """It was saved by `save_after_five_steps` on two ranks."""
    states = torch.load(TESTS / "stored/wire-state-1.pt", weights_only=True)
    [(_, owed), _] = pools[TWO_RANKS].configure(**KEEPING).run(save_after_five_steps)
    pools[TWO_RANKS].run(load_and_drain, states, owed)


def save_with_equal_weights(steps):
    run = Run("Horovod")
    run.train(range(steps))
    synchronize_weights(run.owner)
    return run.save()


def test_local_steps_go_on_at_another_size_from_the_state_of_rank_0(pools):
    def go_on(saved):
        run = Run("Horovod").load(saved)
        state = wire_state_dict(run.owner)
        assert state["local_steps"] == 10 and state["momentum"].keys() == state["shapes"].keys()
        run.train(range(10, 20))
        synchronize_weights(run.owner)
        return run.train([])

    saved = pools[TCP_HOSTS].configure(**LOCAL).run(save_with_equal_weights, 10)[0]
    shape, variables = on_hosts(0, 1)
    job = pools[shape].configure(PERSEUS_REPLICA_CHECK="raise", **LOCAL, **variables)
    assert len(set(job.run(go_on, saved))) == 1


def test_a_job_on_one_host_hands_on_no_stale_shared_weights(pools):
    saved = pools[TCP_HOSTS].configure(**LOCAL).run(save_with_equal_weights, 9)[0]
    job = pools[TWO_RANKS].configure(**LOCAL)
    assert job.run(lambda: wire_state_dict(Run("Horovod").load(saved).owner)["shared"]) == [{}, {}]


def test_a_state_that_does_not_fit_is_refused_on_every_rank_and_changes_nothing(pools):
    def run():
        feed, other = Feed(SHAPES), Feed([(40,), (5, 3)])
        feed.train(range(3))
        other.train(range(3))
        earlier = wire_state_dict(feed.optimizer)
        feed.train(range(3, 5))
        own = wire_state_dict(feed.optimizer)
        both = hvd.allgather_object(own)
        for bad, words in (
            (wire_state_dict(other.optimizer), r"'1' of shape \[5, 3\]"),
            ({**own, "format": 2}, "format 2, by a newer Perseus"),
            (feed.optimizer.state_dict(), "not what wire_state_dict"),
            (None, "not what wire_state_dict"),
            ({key: each for key, each in own.items() if key != "order"}, "no 'order'"),
            (both[0], "rank 1 of 2 is missing"),
            ([both[0], earlier], "at different steps"),
            (earlier, r"step 2\+1 of 2 ranks on rank 0 and of step 1\+1"),
        ):
            with pytest.raises((ValueError, HorovodInternalError), match=words):
                load_wire_state_dict(feed.optimizer, bad if hvd.rank() else own)
        torch.testing.assert_close(wire_state_dict(feed.optimizer)["held"], own["held"])
        with pytest.raises(TypeError, match="not a plain ParameterList"):
            wire_state_dict(feed.model)

    pools[TWO_RANKS].configure(**KEEPING).run(run)
