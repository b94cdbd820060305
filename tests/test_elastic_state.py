"""The states, their handlers and the sampler, in a job that loses nobody."""

import copy
import random

import numpy as np
import pytest
import torch

import perseus.torch.horovod as hvd
from perseus.torch.horovod.elastic import state as handlers
from perseus.torch.optim import ShardedOptimizer
from support.feed import Feed, assert_all_close, gradients_at
from support.jobs import THREE_RANKS, TWO_RANKS
from support.pool import on_every_rank
from support.training import OneOfTheRanks, loss_of, network, train


@pytest.fixture(scope="module", params=["2 ranks"])
def kind_of_job():
    return TWO_RANKS, {}


def everything(state):
    parts = (state.model, state.optimizer, state.scheduler)
    return copy.deepcopy(([each.state_dict() for each in parts], state.notes, state.step))


def make_state():
    model = torch.nn.Sequential(network(), torch.nn.BatchNorm1d(6))
    torch.nn.init.constant_(model[1].weight, 1 + hvd.rank())
    optimizer = OneOfTheRanks().wrap(torch.optim.Adam(model.parameters()), model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    return hvd.elastic.TorchState(
        model, optimizer, scheduler=scheduler, notes={"a": []}, step=hvd.rank()
    )


def advance(state):
    train(OneOfTheRanks(), state.model, state.optimizer, [state.step])
    state.scheduler.step()
    state.notes["a"].append(torch.ones(2))
    state.step += 1


@on_every_rank
def test_a_commit_can_be_gone_back_to_again_and_again():
    state = make_state()
    model, scheduler = state.model, state.scheduler
    for _ in range(2):
        advance(state)
        state.commit()
    committed = everything(state)
    for _ in range(2):
        advance(state)
        state.restore()
        torch.testing.assert_close(everything(state), committed, rtol=0, atol=0)
        assert all(each.grad is None for each in model.parameters())
    assert (state.model, state.scheduler, scheduler.optimizer) == (
        model,
        scheduler,
        state.optimizer,
    )


@on_every_rank
def test_sync_gives_what_rank_0_has_now():
    state = make_state()
    advance(state)
    if hvd.rank() == 0:
        state.scheduler.step()
        state.notes["loss"] = loss_of(state.model, 0)(0).detach()
        state.step = 7
    expected = hvd.broadcast_object(everything(state))
    state.sync()
    torch.testing.assert_close(everything(state), expected, rtol=0, atol=0)
    assert state.scheduler.optimizer is state.optimizer


@on_every_rank
def test_values_that_are_hard_to_copy_and_names_that_are_taken():
    state = hvd.elastic.ObjectState(loss=torch.ones(1, requires_grad=True) * 2)
    state.loss = None
    state.restore()
    assert state.loss == 2
    with pytest.raises(ValueError, match="cannot hold 'commit'"):
        hvd.elastic.TorchState(commit=0)
    with pytest.raises(TypeError, match="must be a State, not int"):
        hvd.elastic.run(print)(3)


@on_every_rank
def test_a_handler_of_ones_own():
    calls = []

    class Handler(handlers.StateHandler):
        def save(self):
            calls.append(("save", self.value))

        def sync(self):
            calls.append(("sync", self.value))

    before = handlers.get_handler_registry()
    handlers.set_handler_registry([*before, (str, Handler)])
    try:
        state = hvd.elastic.TorchState(word="old")
    finally:
        handlers.set_handler_registry(before)
    state.word = "new"
    state.sync()
    assert calls == [("save", "new"), ("sync", "new")]
    with pytest.raises(NotImplementedError, match="Handler does not define restore"):
        state.restore()


@on_every_rank
def test_a_sharded_optimizer_keeps_the_rate_that_a_reset_callback_sets():
    model, rates = network(), []
    optimizer = ShardedOptimizer(torch.optim.Adam(model.parameters(), 1), model.named_parameters())

    @hvd.elastic.run
    def step(state):
        rates.append(optimizer.param_groups[0]["lr"])
        train(OneOfTheRanks(), model, optimizer, [0])
        if len(rates) == 1:
            state.on_hosts_updated(0, 2)
        state.commit()

    state = hvd.elastic.TorchState(model, optimizer)
    state.register_reset_callbacks([lambda: optimizer.param_groups[0].update(lr=2)])
    step(state)
    assert rates == [1, 2]


@on_every_rank
def test_an_interrupt_keeps_the_steps_since_the_commit_and_an_error_drops_them():
    seen = []

    @hvd.elastic.run
    def count(state):
        seen.append(state.step)
        state.step += 1
        if len(seen) == 1:
            hvd.rank() or state.on_hosts_updated(0, 2)
            state.check_host_updates()
        if len(seen) == 2:
            raise hvd.HorovodInternalError("made up")
        return hvd.allreduce(torch.ones(1), op=hvd.Sum)

    state = hvd.elastic.ObjectState(step=10 + hvd.rank())
    state.register_reset_callbacks([lambda: resets.append(hvd.size())])
    resets = []
    assert count(state) == 2
    assert (seen, resets) == ([10, 11, 11], [2, 2])
    with pytest.raises(hvd.MismatchError):
        hvd.elastic.run(lambda _: hvd.allreduce(torch.ones(1 + hvd.rank())))(state)


@pytest.mark.recent_torch
def test_a_grad_scaler_starts_the_step_afresh(pools):
    def check():
        shapes, scaler, attempts = [(3,)], torch.amp.GradScaler("cpu"), []
        feed = Feed(shapes)

        @hvd.elastic.run
        def step(state):
            attempts.append(None)
            scaler.scale(feed.loss(gradients_at(0, shapes))).backward()
            scaler.unscale_(feed.optimizer)
            if len(attempts) == 1:
                raise hvd.HorovodInternalError("made up")
            scaler.step(feed.optimizer)

        step(hvd.elastic.TorchState(feed.model, feed.optimizer))
        assert_all_close(feed.applied, [gradients_at(0, shapes)[0].mean(0)])

    pools[TWO_RANKS].configure().run(check)


@on_every_rank
def test_a_second_phase_of_training_gets_a_whole_epoch():
    state = hvd.elastic.TorchState(sampler=hvd.elastic.ElasticSampler(range(8)))

    @hvd.elastic.run
    def phase(state):
        state.sampler.set_epoch(0)
        return [state.sampler.record_batch(0, 1) for _ in state.sampler]

    assert len(phase(state)) == len(phase(state)) == 4


@pytest.mark.parametrize(
    "variable", ["PERSEUS_ACCUMULATE_N_STEPS", "PERSEUS_DOWNSAMPLE_N_ELEMENTS"]
)
def test_what_is_carried_over_goes_back_too(pools, variable):
    def check():
        shapes = [(9, 5)]
        feed = Feed(shapes)
        state = hvd.elastic.TorchState(feed.model, feed.optimizer)
        state.sync()
        feed.train(range(4))
        state.commit()
        feed.train([50])
        feed.loss(gradients_at(51, shapes)).backward()
        state.restore()
        state.sync()
        feed.train([4, 5])
        for _ in range(3):
            feed.step([np.zeros((2, 9, 5))])
        total = sum(gradients_at(step, shapes)[0].mean(0) for step in range(6))
        assert_all_close(feed.applied, [total / (3 if "ACCUMULATE" in variable else 1)])

    pools[TWO_RANKS].configure(**{variable: "3"}).run(check)


@pytest.mark.parametrize("seed", range(5))
def test_the_sampler_shares_out_what_is_left(pools, seed):
    dice = random.Random(seed)
    count, epoch = dice.randrange(1, 40), dice.randrange(5)
    done = dice.choice([count - 1, count, dice.randrange(count)])

    def share():
        sampler = hvd.elastic.ElasticSampler(range(count), seed=seed)
        sampler.load_state_dict({"epoch": epoch, "processed_num": done})
        sampler.set_epoch(epoch)
        resumed = list(sampler)
        assert len(sampler) == len(resumed)
        sampler.set_epoch(epoch)
        assert len(sampler) == -(-count // 3)
        return resumed

    order = list(range(count))
    random.Random(seed + epoch).shuffle(order)
    dealt = [index for turn in zip(*pools[THREE_RANKS].configure().run(share)) for index in turn]
    assert dealt[: count - done] == order[done:]
    assert len(dealt) - (count - done) < 3
    assert set(dealt) == set(order[done:])
