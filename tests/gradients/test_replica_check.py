"""Replicas that have diverged are noticed, named, and on request repaired."""

import warnings

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer

import perseus.torch.horovod as hvd
from perseus.torch.optim import ShardedOptimizer
from support import gpu
from support.groups import run_in_group
from support.jobs import THREE_RANKS
from support.reference import bits
from support.training import OneProcess, loss_of, network, sgd, train

FRONT_ENDS = ["DistributedOptimizer", "ShardedOptimizer", "DDP"]
PLACES = {"host": {}, "GPU": gpu.variables(seed=2, lazy=1)}


def run(pools, function, mode=None, every=None, place="host"):
    given = {"PERSEUS_REPLICA_CHECK": mode, "PERSEUS_REPLICA_CHECK_N_STEPS": every and str(every)}
    variables = {**PLACES[place], **{name: text for name, text in given.items() if text}}
    return run_in_group(pools[THREE_RANKS].configure(**variables), "gloo", function, **variables)


class Trainer:
    def __init__(self, front_end):
        self.model = self.forward = network()
        self.optimizer, self.steps = sgd(self.model), 0
        if front_end == "DDP":
            self.forward = nn.parallel.DistributedDataParallel(self.model)
        else:
            wrap = ShardedOptimizer if "Sharded" in front_end else hvd.DistributedOptimizer
            self.optimizer = wrap(self.optimizer, self.model.named_parameters())

    def train(self, count):
        """Returns the warnings."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(count):
                self.steps += 1
                self.optimizer.zero_grad()
                loss_of(self.forward, self.steps - 1)(hvd.rank()).backward()
                self.optimizer.step()
        return [str(each.message) for each in caught if each.category is RuntimeWarning]

    def flip_bit(self, rank):
        if hvd.rank() == rank:
            self.model[2].weight.data.view(torch.int32)[0, 0] ^= 1 << 20

    def refusal(self, count):
        with pytest.raises(hvd.DivergenceError) as caught:
            self.train(count)
        return self.steps, str(caught.value)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_by_default_one_warning_after_the_first_step(pools, front_end, place):
    def work():
        trainer = Trainer(front_end)
        trainer.flip_bit(1)
        return trainer.train(1), trainer.train(3)

    ([warning], later), *others = run(pools, work, every=1, place=place)
    assert "on rank 1, '2.weight' differs from that of the majority" in warning
    assert "broadcast_parameters" in warning and "learning rate" in warning
    assert not later and others == [([], [])] * 2


@pytest.mark.parametrize("front_end", FRONT_ENDS)
@pytest.mark.parametrize(("every", "due"), [(None, 101), (5, 6)])
def test_all_ranks_raise_at_the_next_check(pools, front_end, every, due):
    def work():
        trainer = Trainer(front_end)
        trainer.train(due - 1)
        trainer.flip_bit(0)
        return trainer.refusal(1)

    for steps, message in run(pools, work, "raise", every):
        assert steps == due and "on rank 0, '2.weight' differs" in message


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_another_learning_rate(pools, front_end):
    def work():
        trainer = Trainer(front_end)
        trainer.optimizer.param_groups[0]["lr"] *= 2 if hvd.rank() == 2 else 1
        return trainer.refusal(1)[1]

    assert all("on rank 2, " in message for message in run(pools, work, "raise"))


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_repair_takes_the_majoritys_weights_and_state(pools, front_end, place):
    def work():
        trainer, reference = Trainer(front_end), network()
        trainer.train(2)
        if hvd.rank() == 0:
            trainer.optimizer.param_groups[0]["lr"] = 0.5
            if "Sharded" not in front_end:
                trainer.optimizer.state[trainer.model[0].bias]["momentum_buffer"].fill_(7)
        trainer.train(3)
        expected = train(OneProcess(), reference, sgd(reference), range(5))
        torch.testing.assert_close(trainer.model.state_dict(), expected)
        return b"".join(bits(each.detach()) for each in trainer.model.parameters())

    assert len(set(run(pools, work, "repair", 1, place))) == 1


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_off(pools, front_end):
    def work():
        trainer = Trainer(front_end)
        trainer.flip_bit(1)
        return trainer.train(2)

    assert run(pools, work, "off") == [[]] * 3


@pytest.mark.parametrize("has_fault", [False, True])
def test_ranks_that_have_joined_do_not_count(pools, has_fault):
    def work():
        trainer = Trainer("DistributedOptimizer")
        warned = trainer.train(1 if hvd.rank() == 0 else 3)
        if hvd.rank():
            trainer.flip_bit(2 if has_fault else None)
            warned += trainer.train(1)
        hvd.join()
        return ["on rank 2, '2.weight' differs from that of rank 1" in each for each in warned]

    assert run(pools, work, every=1) == [[], [True] * has_fault, []]


@pytest.mark.parametrize("has_fault", [False, True])
def test_ranks_that_have_joined_a_ddp_model_do_not_count(pools, has_fault):
    def work():
        trainer = Trainer("DDP")
        with Join([trainer.forward]):
            warned = trainer.train(1 if hvd.rank() == 0 else 3)
            if hvd.rank():
                trainer.flip_bit(2 if has_fault else None)
                warned += trainer.train(1)
        return ["on rank 2, '2.weight' differs from that of rank 1" in each for each in warned]

    assert run(pools, work, every=1) == [[], [True] * has_fault, []]


def test_a_ddp_model_that_is_updated_by_hand(pools):
    def work():
        model = nn.parallel.DistributedDataParallel(network())
        with pytest.raises(hvd.DivergenceError, match="on rank 1, "):
            for step in range(2):
                loss_of(model, step)(hvd.rank()).backward()
                for parameter in model.parameters():
                    parameter.data -= parameter.grad * (0.2 if hvd.rank() == 1 else 0.1)

    run(pools, work, "raise")


@pytest.mark.parametrize("kind", ["two optimizers", "ZeRO"])
def test_no_false_alarm_while_a_ddp_model_is_half_updated(pools, kind):
    def work():
        model = nn.parallel.DistributedDataParallel(network())
        if kind == "ZeRO":
            optimizers = [ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)]
        else:
            optimizers = [sgd(model.module[:2]), sgd(model.module[2:])]
        for step in range(3):
            model.zero_grad()
            loss_of(model, step)(hvd.rank()).backward()
            for optimizer in optimizers[:: 1 if hvd.rank() else -1]:
                optimizer.step()
        return b"".join(bits(each.detach()) for each in model.parameters())

    assert len(set(run(pools, work, "raise", 1))) == 1


def test_a_step_with_no_gradients_may_precede_the_broadcast(pools):
    def work():
        trainer = Trainer("DistributedOptimizer")
        trainer.flip_bit(1)
        trainer.optimizer.step()
        return trainer.refusal(1)[0]

    assert run(pools, work, "raise") == [1] * 3
