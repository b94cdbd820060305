"""Ranks make different backward passes, and still get what one process gets."""

import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import perseus.torch.horovod as hvd
from support.jobs import THREE_RANKS
from support.own_passes import HAS_SCALER, SAFE_ENDINGS, SEVERAL_BUCKETS, Ending, on_each_rank
from support.reference import values
from support.training import (
    OneOfTheRanks,
    OneProcess,
    compare_with_one_process,
    loss_of,
    matches_one_process,
    network,
    sgd,
)


@pytest.fixture
def job(pools):
    return pools[THREE_RANKS].configure(**SEVERAL_BUCKETS)


def out_of_memory(_):
    raise MemoryError


class Passes:
    """What one rank can do in a step. The model's middle layer is used twice."""

    def __init__(self, model, optimizer, ending, step, rank):
        self.model, self.optimizer, self.ending = model, optimizer, ending
        self.seed, self.rank = 10 * step, rank

    def whole(self, middle=None, factor=1):
        def forward(inputs):
            hidden = self.model[:2](inputs)
            for _ in range(2):
                hidden = (middle or self.model[2:4])(hidden)
            return self.model[4:](hidden)

        self.seed += 1
        self.ending.backward(loss_of(forward, self.seed)(self.rank) * factor)

    def overflowing(self):
        self.whole(factor=math.inf)

    def constant(self):
        self.ending.backward(torch.zeros((), requires_grad=True))

    def nested(self):
        self.whole(lambda hidden: checkpoint(self.model[2:4], hidden, use_reentrant=True))

    def raising(self):
        def middle(hidden):
            hidden.register_hook(out_of_memory)
            return self.model[2:4](hidden)

        with pytest.raises(MemoryError):
            self.whole(middle)

    def zero_optimizer(self):
        self.optimizer.zero_grad()

    def zero_model(self):
        self.model.zero_grad()

    def zero_in_place(self):
        self.model.zero_grad(set_to_none=False)

    def make(self, names):
        for name in names.split():
            getattr(self, name)()


def train(side, how, passes_at, **options):
    model, ending = network(), Ending(how, side)
    optimizer = side.wrap(sgd(model), model, **options)
    for step in range(5):
        optimizer.zero_grad()

        def passes(rank, step=step):
            Passes(model, optimizer, ending, step, rank).make(passes_at(step, rank))

        on_each_rank(side, model, passes)
        ending.step(model, optimizer)
    return ending.result(model)


def odd_ones(odd, usual="whole"):
    """In the first step, before any layout is known, and on other ranks in later ones."""
    return lambda step, rank: odd if (step, rank) in ((0, 1), (2, 0), (3, 2)) else usual


ODD_PASSES = [
    "",
    "constant",
    "whole whole whole",
    "whole zero_optimizer",
    "whole zero_in_place",
    "whole zero_model whole",
    "raising zero_optimizer",
    "raising zero_model whole",
    "raising",
    "raising whole",
    "nested",
    "nested nested",
]


@pytest.mark.parametrize("how", SAFE_ENDINGS)
@pytest.mark.parametrize("odd", ODD_PASSES, ids=lambda odd: odd or "none")
@matches_one_process
def test_one_rank_makes_other_passes(side, odd, how):
    return train(side, how, odd_ones(odd))


@pytest.mark.parametrize("odd", ["", "constant", "whole whole", "raising zero_model", "nested"])
@matches_one_process
def test_an_edit_by_hand_when_some_rank_has_seen_the_final_average(side, odd):
    return train(side, "clamp", odd_ones(odd))


@pytest.mark.parametrize("how", SAFE_ENDINGS)
@pytest.mark.parametrize("last", ["whole", "whole whole", "whole whole whole whole"])
@pytest.mark.parametrize("on", ["all ranks", "one rank"])
@matches_one_process
def test_a_window_that_is_not_as_long_as_declared(side, on, last, how):
    def passes_at(step, rank):
        return last if step in (2, 4) and (on == "all ranks" or rank == 1) else "whole whole whole"

    return train(side, how, passes_at, backward_passes_per_step=3)


@matches_one_process
def test_a_loop_that_clamps_after_each_window_does_so_after_a_short_one(side):
    def passes_at(step, rank):
        return "whole" if step == 2 else "whole whole"

    return train(side, "clamp", passes_at, backward_passes_per_step=2)


if HAS_SCALER:

    @pytest.mark.parametrize("how", ["GradScaler", "GradScaler, clip norm"])
    @pytest.mark.parametrize(
        ("declared", "usual", "odd", "scale"),
        [
            (2, "whole", "overflowing", 128),
            (1, "whole", "whole overflowing", 128),
            (1, "", "overflowing", 128),
            (1, "whole", "overflowing zero_optimizer whole", 1024),
        ],
        ids=["in a short window", "in a further pass", "in the only pass", "that is discarded"],
    )
    @matches_one_process
    def test_an_overflow_on_one_rank(side, declared, usual, odd, scale, how):
        def passes_at(step, rank):
            return "whole " * declared if step in (1, 4) else odd_ones(odd, usual)(step, rank)

        result = train(side, how, passes_at, backward_passes_per_step=declared)
        assert result["loss scale"] == scale
        return result


@pytest.mark.parametrize("how", SAFE_ENDINGS)
@matches_one_process
def test_inputs_that_take_different_numbers_of_passes_to_craft(side, how):
    model, ending = network(), Ending(how, side)
    optimizer = side.wrap(sgd(model), model)
    for step in range(3):

        def passes(rank, step=step):
            inputs = values(rank, (4, 6), seed=step)
            for _ in range((step + rank) % 3):
                inputs.requires_grad_()
                model(inputs).square().sum().backward()
                inputs = inputs.detach() + 0.1 * inputs.grad
            optimizer.zero_grad()
            ending.backward(model(inputs).square().mean())

        on_each_rank(side, model, passes)
        ending.step(model, optimizer)
    return ending.result(model)


@pytest.mark.parametrize("how", SAFE_ENDINGS)
@pytest.mark.parametrize("passes", ["nested", "whole whole"])
@matches_one_process
def test_passes_beside_a_rank_that_has_joined(side, passes, how):
    model, ending = network(), Ending(how, side)
    optimizer = side.wrap(sgd(model), model)
    for step, ranks in enumerate([[0, 1, 2], [0, 2], [0, 2], [2]]):
        if side.is_distributed and hvd.rank() not in ranks:
            break
        optimizer.zero_grad()

        def own(rank, step=step):
            Passes(model, optimizer, ending, step, rank).make(passes)

        on_each_rank(side, model, own, ranks)
        ending.step(model, optimizer)
    if side.is_distributed:
        hvd.broadcast_parameters(model.state_dict(), hvd.join())
    return model.state_dict()


def test_what_no_rank_can_get_right_is_refused_by_all(job):
    def train_around(side, skipped=()):
        model, ending, refused = network(), Ending("clamp", side), []
        optimizer = side.wrap(sgd(model), model)
        for step in (each for each in range(4) if each not in skipped):
            optimizer.zero_grad()

            def passes(rank, step=step):
                names = "whole zero_model" if (step, rank) == (1, 1) else "whole"
                Passes(model, optimizer, ending, step, rank).make(names)

            on_each_rank(side, model, passes)
            try:
                ending.step(model, optimizer)
            except hvd.DivergenceError as error:
                assert "synchronize()" in str(error)
                refused.append(step)
        return model.state_dict(), refused

    def compare():
        found, refused = train_around(OneOfTheRanks())
        torch.testing.assert_close(found, train_around(OneProcess(), refused)[0])
        return refused

    assert job.run(compare) in ([[]] * 3, [[1]] * 3)


@pytest.mark.parametrize("as_dense", [False, True])
@pytest.mark.parametrize("counts", [[1, 2, 3, 1], [2, 0, 0, 1]])
def test_accumulated_steps_count_every_sparse_pass(pools, counts, as_dense):
    def program(side):
        table = nn.Embedding.from_pretrained(torch.zeros(4, 1), freeze=False, sparse=True)
        plain = torch.optim.SGD(table.parameters(), lr=1)
        optimizer = side.wrap(plain, table, sparse_as_dense=as_dense)
        for count in counts:
            optimizer.zero_grad()
            for _ in range(count):
                side.mean(lambda rank: table(torch.tensor([rank, 3])).sum()).backward()
            optimizer.step()
        # One process has made a whole update at each step, and the loss is linear.
        return table.weight.detach() / (1 if side.is_distributed else 2)

    compare_with_one_process(pools[THREE_RANKS].configure(PERSEUS_ACCUMULATE_N_STEPS="2"), program)


def test_a_hook_that_would_edit_an_edited_average_on_one_rank_only(job):
    def try_it(declared):
        weight, other = (torch.nn.Parameter(torch.zeros(())) for _ in range(2))
        weight.register_post_accumulate_grad_hook(lambda each: (each.grad.mul_(0.5), None)[1])
        plain = torch.optim.SGD([weight, other], lr=1)
        optimizer = hvd.DistributedOptimizer(plain, backward_passes_per_step=declared)
        (weight * 24 + other).backward()
        weight.grad.mul_(0.5)
        try:
            (other + (weight * 12 if hvd.rank() == 0 else 0)).backward()
            optimizer.step()
        except hvd.DivergenceError as error:
            return str(error), weight.item()
        return None, weight.item()

    for error, weight in job.run(try_it, 1):
        assert "rank 0 had a hook use an edited average" in error and weight == 0
    assert job.run(try_it, 2) == [(None, pytest.approx(-((6 + 12) / 2 + 6 + 6) / 3))] * 3


def test_passes_pair_again_after_a_refusal(job):
    def read_after_it():
        weight = torch.nn.Parameter(torch.zeros(()))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1))
        (weight * 2).backward()
        if hvd.rank() == 0:
            weight.grad.mul_(0.5)
            (weight * 2).backward()
        with pytest.raises(hvd.DivergenceError):
            optimizer.step()
        optimizer.zero_grad()
        (weight * 3 * hvd.rank()).backward()
        read = weight.grad.item() if hvd.rank() == 0 else None
        hvd.barrier()
        optimizer.step()
        return read

    assert job.run(read_after_it)[0] == 3


def test_a_pass_beyond_the_declared_ones_is_averaged_at_once(job):
    def read_alone():
        weight = torch.nn.Parameter(torch.zeros(()))
        plain = torch.optim.SGD([weight], lr=1)
        optimizer = hvd.DistributedOptimizer(plain, backward_passes_per_step=2)
        for _ in range(3):
            (weight * 2 * hvd.rank()).backward()
        read = weight.grad.item() if hvd.rank() == 0 else None
        hvd.barrier()
        optimizer.step()
        return read

    assert job.run(read_alone)[0] == 6
