"""DistributedOptimizer gives one process's weights, in every kind of training loop."""

import contextlib
import copy
import pickle
import random
import time

import pytest
import torch
from torch import nn

import perseus.torch.horovod as hvd
from support.training import loss_of, matches_one_process, network, sgd, train


@pytest.mark.parametrize("kind", ["SGD", "Adam", "RMSprop"])
@matches_one_process
def test_plain_loop(side, kind):
    model = network().double()
    optimizer = side.wrap(getattr(torch.optim, kind)(model.parameters(), lr=0.01), model)
    return train(side, model, optimizer, dtype=torch.float64), optimizer.state_dict()["state"]


@matches_one_process
def test_several_buckets(side):
    model = network(width=400, depth=6)
    return train(side, model, side.wrap(sgd(model), model), width=400)


@matches_one_process
def test_parameters_without_names(side):
    model = network()
    optimizer = hvd.DistributedOptimizer(sgd(model)) if side.is_distributed else sgd(model)
    return train(side, model, optimizer)


@matches_one_process
def test_predivided_average(side):
    model = network()
    return train(side, model, side.wrap(sgd(model), model, gradient_predivide_factor=8))


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@pytest.mark.parametrize("declared", [1, 3])
@matches_one_process
def test_accumulation_over_any_number_of_passes(side, declared, op):
    model = network()
    optimizer = side.wrap(sgd(model), model, backward_passes_per_step=declared, op=op)
    weight = hvd.size() if op == hvd.Sum and not side.is_distributed else 1
    for step, passes in enumerate([3, 3, 1, 4, 7, 3]):
        optimizer.zero_grad()
        for each in range(passes):
            (side.mean(loss_of(model, 10 * step + each)) * weight / 10).backward()
        optimizer.step()
    return model.state_dict()


@matches_one_process
def test_ranks_make_different_numbers_of_passes(side):
    model = network()
    optimizer = side.wrap(sgd(model), model)
    for step in range(4):
        optimizer.zero_grad()
        for rank in [hvd.rank()] if side.is_distributed else range(hvd.size()):
            for each in range((rank + step) % 3):
                share = 1 if side.is_distributed else hvd.size()
                (loss_of(model, 10 * step + each)(rank) / share).backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize("synchronizes", [True, False])
@matches_one_process
def test_clipping_sees_the_reduced_gradients(side, synchronizes):
    model = network()
    optimizer = side.wrap(sgd(model), model)
    for step in range(4):
        optimizer.zero_grad()
        side.mean(loss_of(model, step)).backward()
        context = contextlib.nullcontext()
        if synchronizes and side.is_distributed:
            optimizer.synchronize()
            context = optimizer.skip_synchronize()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        with context:
            optimizer.step()
    return model.state_dict()


@matches_one_process
def test_a_collective_between_backward_and_step_on_ranks_that_differ(side):
    model = network()
    optimizer = side.wrap(sgd(model), model)
    for step in range(3):
        optimizer.zero_grad()
        if not side.is_distributed:
            (loss_of(model, step)(0) / hvd.size()).backward()
        elif hvd.rank() == 0:
            loss_of(model, step)(0).backward()
        assert hvd.allreduce(torch.ones(1), name="metric") == 1
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize("how", ["optimizer", "zeros", "model", "never"])
@matches_one_process
def test_ways_to_clear_gradients(side, how):
    model = network()
    optimizer = side.wrap(sgd(model), model)
    clear = {
        "optimizer": optimizer.zero_grad,
        "zeros": lambda: optimizer.zero_grad(set_to_none=False),
        "model": model.zero_grad,
        "never": lambda: None,
    }[how]
    for step in range(5):
        clear()
        side.mean(loss_of(model, step)).backward()
        if step != 2:  # as when a script drops a bad batch
            optimizer.step()
    return model.state_dict()


@matches_one_process
def test_gradients_that_the_script_assigns(side):
    model = network()
    optimizer = side.wrap(sgd(model), model)
    for step in range(3):
        grads = torch.autograd.grad(side.mean(loss_of(model, step)), model.parameters())
        for parameter, grad in zip(model.parameters(), grads):
            parameter.grad = grad
        optimizer.step()
    return model.state_dict()


@matches_one_process
def test_wrapping_after_backward_and_with_state(side):
    model = network()
    plain = sgd(model)
    for parameter in model.parameters():
        plain.state[parameter]["momentum_buffer"] = torch.ones_like(parameter)
    side.mean(loss_of(model, 0)).backward()
    side.wrap(plain, model).step()
    return model.state_dict()


@matches_one_process
def test_closure(side):
    model = network().double()
    optimizer = side.wrap(torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3), model)

    def closure():
        optimizer.zero_grad()
        loss = side.mean(loss_of(model, 0, dtype=torch.float64))
        loss.backward()
        return hvd.allreduce(loss.detach())

    return [optimizer.step(closure) for _ in range(2)], model.state_dict()


@pytest.mark.parametrize("made", ["before wrapping", "after wrapping"])
@matches_one_process
def test_scheduler(side, made):
    model = network()
    plain = sgd(model)
    optimizer = side.wrap(plain, model) if made == "after wrapping" else plain
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer = optimizer if made == "after wrapping" else side.wrap(plain, model)
    for step in range(3):
        train(side, model, optimizer, [step])
        optimizer.load_state_dict(optimizer.state_dict())
        scheduler.step()
    return model.state_dict()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@matches_one_process
def test_a_copy_trains_on(side, duplicate):
    model = network()
    optimizer = side.wrap(sgd(model), model)
    return train(side, model, optimizer), train(side, *duplicate((model, optimizer)))


@matches_one_process
def test_a_new_optimizer_for_each_task(side):
    model = network()
    optimizers = []
    for task in range(3):
        optimizers.append(side.wrap(sgd(model), model))
        train(side, model, optimizers[-1], [task, task + 1])
    return train(side, model, optimizers[0])


@matches_one_process
def test_adversaries_with_a_gradient_penalty(side):
    forger, judge = network(), network()
    forging, judging = side.wrap(sgd(forger), forger), side.wrap(sgd(judge), judge)

    def penalized(inputs):
        fake = forger(inputs).detach().requires_grad_()
        (slope,) = torch.autograd.grad(judge(fake).sum(), fake, create_graph=True)
        return judge(inputs) + slope

    for step in range(4):
        judge.requires_grad_(True)
        judging.zero_grad()
        side.mean(loss_of(penalized, step)).backward()
        judging.step()
        judge.requires_grad_(step % 2 == 0)
        train(side, nn.Sequential(forger, judge), forging, [step])
    return forger.state_dict(), judge.state_dict()


@matches_one_process
def test_training_goes_on_after_a_backward_pass_that_raised(side):
    model = network(width=400, depth=6)
    optimizer = side.wrap(sgd(model), model)
    train(side, model, optimizer, [0], width=400)
    hook = model[0].weight.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(side, model, optimizer, [1], width=400)
    hook.remove()
    return train(side, model, optimizer, width=400)


@matches_one_process
def test_gradients_accumulate_over_a_backward_pass_that_raised(side):
    model = network(width=400, depth=6)
    optimizer = side.wrap(sgd(model), model)
    train(side, model, optimizer, [0], width=400)
    hidden = model[:2](torch.ones(400))
    hidden.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        side.mean(loss_of(lambda x: model[2:](x + hidden), 1, 400)).backward()
    side.mean(loss_of(model, 2, 400)).backward()
    optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize("seed", range(5))
@matches_one_process
def test_random_paths_at_random_speeds(side, seed):
    """Each rank goes through some of the layers, in an order of its own."""
    model = network(width=300, depth=8)
    optimizer = side.wrap(sgd(model), model)

    def loss(step, rank):
        dice = random.Random(f"{seed} {step} {rank}")
        path = dice.sample(range(8), dice.choice([1, 4, 8, 8, 8]))
        time.sleep(dice.uniform(0, 0.003))
        return loss_of(nn.Sequential(*(model[2 * i : 2 * i + 2] for i in path)), step, 300)(rank)

    for step in range(6):
        optimizer.zero_grad()
        side.mean(lambda rank: loss(step, rank)).backward()  # noqa: B023
        optimizer.step()
    return model.state_dict()
