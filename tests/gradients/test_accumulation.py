"""PERSEUS_ACCUMULATE_N_STEPS, against one process that makes a step for three batches."""

import pytest
import torch
from torch import nn

import perseus.torch.horovod as hvd
from support import gpu
from support.feed import Feed, assert_all_close, gradients_at
from support.jobs import ONE_RANK, TCP_HOSTS, THREE_RANKS, TWO_RANKS
from support.pool import on_every_rank
from support.reference import values
from support.training import loss_of, matches_one_process, network, sgd

WINDOW = 3
VARIABLES = {"PERSEUS_ACCUMULATE_N_STEPS": str(WINDOW), "PERSEUS_ALLREDUCE_DTYPE": "1"}
KINDS = {
    "1 rank": (ONE_RANK, VARIABLES),
    "2 ranks": (TWO_RANKS, VARIABLES),
    "GPU, NCCL": (THREE_RANKS, {**VARIABLES, **gpu.variables(seed=13)}),
}


@pytest.fixture(scope="module", params=KINDS)
def kind_of_job(request):
    return KINDS[request.param]


def windows(side, loss_at, count=3):
    """The loss of each step that this side makes."""
    for first in range(0, count * WINDOW, WINDOW):
        steps = range(first, first + WINDOW)
        if side.is_distributed:
            yield from (lambda step=step: side.mean(loss_at(step)) for step in steps)
        else:
            yield lambda steps=steps: sum(side.mean(loss_at(step)) for step in steps) / WINDOW


@pytest.mark.parametrize("edit", ["none", "clip", "replace"])
@pytest.mark.parametrize("passes", [1, 2])
@matches_one_process
def test_an_unchanged_loop(side, edit, passes):
    model = network()
    optimizer = side.wrap(sgd(model), model)
    for loss in windows(side, lambda step: loss_of(model, step)):
        model.zero_grad(set_to_none=passes == 1)
        for _ in range(passes):
            loss().backward()
        if edit == "clip":
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        elif edit == "replace":
            model[0].weight.grad = model[0].weight.grad / 4
        optimizer.step()
    return model.state_dict()


@matches_one_process
def test_closures(side):
    model = network()
    optimizer = side.wrap(sgd(model), model)
    for loss in windows(side, lambda step: loss_of(model, step)):
        losses = []

        def closure(loss=loss, losses=losses):
            optimizer.zero_grad()
            losses.append(loss())
            losses[-1].backward()
            return losses[-1]

        assert [optimizer.step(closure)] == losses
    return model.state_dict()


@on_every_rank
def test_an_optimizer_that_acts_before_it_calls_the_closure():
    class Zeroing(torch.optim.SGD):
        def step(self, closure):
            self.zero_grad()
            return super().step(closure)

    weight = nn.Parameter(torch.zeros(2))
    optimizer = hvd.DistributedOptimizer(Zeroing([weight], lr=1))
    for _ in range(2 * WINDOW):
        optimizer.zero_grad()
        optimizer.step(lambda: weight.sum().backward())
    assert weight.tolist() == pytest.approx([-2, -2])


@matches_one_process
def test_parameters_that_only_some_steps_and_ranks_use(side):
    model = network(depth=4)
    optimizer = side.wrap(sgd(model), model)

    def loss_at(step):
        return lambda rank: loss_of(model[: 6 if (step, rank) == (3, 0) else 4 - step % 3], step)(
            rank
        )

    for loss in windows(side, loss_at):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    return model.state_dict()


@matches_one_process
def test_sparse_gradients(side):
    torch.manual_seed(0)
    model = nn.Embedding(41, 3, sparse=True)
    optimizer = side.wrap(torch.optim.SGD(model.parameters(), lr=0.1), model)

    def loss_at(step):
        return lambda rank: model(values(rank, (5,), torch.int64, step) + 20).square().sum()

    for loss in windows(side, loss_at):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    return model.state_dict()


@on_every_rank
def test_sums_and_gradients_that_are_set_by_hand():
    feed, expected = Feed([(4,)], op=hvd.Sum), 0
    for step in range(2 * WINDOW):
        (everyone,) = gradients_at(step, feed.shapes)
        feed.model[0].grad = torch.from_numpy(everyone[hvd.rank()]).float()
        feed.optimizer.step()
        expected += everyone.sum(0) / WINDOW
        assert bool(feed.applied[0].any()) == (step >= WINDOW - 1)
    assert_all_close(feed.applied[0], expected)


def test_a_step_that_only_some_ranks_make_is_a_clear_error(pools):
    def train():
        feed = Feed([(4,)])
        with pytest.raises(hvd.HorovodInternalError, match=r"N_STEPS some ranks have called step"):
            for step in range(WINDOW):
                feed.optimizer.zero_grad()
                feed.loss(gradients_at(step, feed.shapes)).backward()
                feed.optimizer.synchronize()
                if (step, hvd.rank()) != (1, 1):
                    with feed.optimizer.skip_synchronize():
                        feed.optimizer.step()

    job = pools[TWO_RANKS].configure(**VARIABLES)
    job.forget_job()
    job.run(train)


def test_only_the_last_step_of_a_window_sends_gradients(pools, get_network):
    def train(steps):
        Feed([(250_000,)]).train(range(steps))

    job, host = pools[TCP_HOSTS].configure(**VARIABLES), get_network().hosts[1]
    assert host.bytes_sent_by(job.run, train, WINDOW - 1)["eth0"] < 50_000
    assert host.bytes_sent_by(job.run, train, WINDOW)["eth0"] > 1_000_000
