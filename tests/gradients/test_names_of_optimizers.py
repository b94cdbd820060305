"""The ranks' optimizers find each other, whatever else one rank has built, copied or freed."""

import copy
import gc
import pickle
import time

import pytest
import torch

import perseus.torch.horovod as hvd
from support.jobs import TWO_RANKS
from support.training import loss_of, matches_one_process, network, sgd, train


@pytest.fixture
def job(pools):
    """Ranks that use different names fail after the timeout."""
    return pools[TWO_RANKS].configure(GLOO_TIMEOUT_SECONDS="5")


def another(optimizer):
    model = network()
    return hvd.DistributedOptimizer(sgd(model), model.named_parameters())


def another_that_is_dropped(optimizer):
    another(optimizer)
    gc.collect()


def one_without_names(optimizer):
    return hvd.DistributedOptimizer(sgd(network(depth=1)))


def unpickled(optimizer):
    return pickle.loads(pickle.dumps(optimizer))


def the_same_kept_alive(optimizer):
    return optimizer


EXTRAS = [copy.deepcopy, unpickled, another, another_that_is_dropped, one_without_names]


@pytest.mark.parametrize("extra", [*EXTRAS, the_same_kept_alive])
@matches_one_process
def test_one_rank_has_a_further_optimizer_between_folds(side, extra):
    kept, results = [], []
    for fold in range(3):
        model = network()
        optimizer = side.wrap(sgd(model), model)
        results.append(train(side, model, optimizer, range(fold, fold + 2)))
        if side.is_distributed and hvd.rank() == fold % 2:
            kept.append(extra(optimizer))
        del optimizer
        gc.collect()
    return results


@pytest.mark.parametrize("extra", EXTRAS)
@matches_one_process
def test_one_rank_has_a_further_optimizer_between_two_with_the_same_names(side, extra):
    models, optimizers, kept = [network(), network()], [], []
    for model in models:
        optimizers.append(side.wrap(sgd(model), model))
        if side.is_distributed and hvd.rank() == 0:
            kept.append(extra(optimizers[-1]))
    for step in range(3):
        side.mean(loss_of(lambda x: models[1](models[0](x)), step)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return [model.state_dict() for model in models]


@pytest.mark.parametrize("is_built_first", [False, True])
@pytest.mark.parametrize("extra", EXTRAS)
@matches_one_process
def test_clipping_beside_an_idle_optimizer_and_a_further_one(side, extra, is_built_first):
    def build_further():
        return extra(idle) if side.is_distributed and hvd.rank() == 0 else None

    gc.collect()
    other, model = network(), network()
    idle = side.wrap(sgd(other), other)
    kept = [build_further()] if is_built_first else []
    optimizer = side.wrap(sgd(model), model)
    kept += [] if is_built_first else [build_further()]
    for step in range(2):
        optimizer.zero_grad()
        side.mean(loss_of(model, step)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
    return model.state_dict()


@matches_one_process
def test_optimizers_follow_each_other_at_each_ranks_own_pace(side):
    model = network(depth=1)
    for step in range(20):
        optimizer = side.wrap(torch.optim.SGD(model.parameters(), lr=0.1), model)
        time.sleep(0.0005 * step * (side.is_distributed and hvd.rank() == step % 2))
        train(side, model, optimizer, [step])
        del optimizer
    return model.state_dict()
