"""LAMB beside Algorithm 2 of its paper, in float64."""

import copy
import random

import numpy as np
import pytest
import torch

from perseus.torch.optim import LAMB
from support.reference import values, widened

SHAPES = [(5, 3), (7,), (), (2, 2)]


def reference(
    weights, steps, lr, weight_decay, betas, eps, adam_w_mode, grad_averaging, max_grad_norm
):
    """Each step is a list of gradients, of which some may be None."""
    first, second = ([np.zeros_like(each) for each in weights] for _ in range(2))
    counts = [0] * len(weights)
    for grads in steps:
        norm = np.sqrt(sum((each**2).sum() for each in grads if each is not None))
        for i, grad in enumerate(grads):
            if grad is None:
                continue
            grad = grad / max(1, norm / max_grad_norm) if max_grad_norm else grad
            grad = grad + (0 if adam_w_mode else weight_decay) * weights[i]
            counts[i] += 1
            first[i] = betas[0] * first[i] + (1 - betas[0] if grad_averaging else 1) * grad
            second[i] = betas[1] * second[i] + (1 - betas[1]) * grad**2
            mean, square = (
                first[i] / (1 - betas[0] ** counts[i]),
                second[i] / (1 - betas[1] ** counts[i]),
            )
            update = (
                mean / (np.sqrt(square) + eps) + (weight_decay if adam_w_mode else 0) * weights[i]
            )
            sizes = np.linalg.norm(weights[i]), np.linalg.norm(update)
            weights[i] = weights[i] - lr * (sizes[0] / sizes[1] if all(sizes) else 1) * update
    return weights


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-4)])
@pytest.mark.parametrize("seed", range(12))
def test_random_options(seed, dtype, tolerance):
    dice = random.Random(seed)
    options = {
        "lr": dice.choice([1e-3, 0.1]),
        "weight_decay": dice.choice([0, 0.1]),
        "betas": dice.choice([(0.9, 0.999), (0.5, 0.7)]),
        "eps": dice.choice([1e-8, 1e-2]),
        "adam_w_mode": dice.random() < 0.5,
        "grad_averaging": dice.random() < 0.5,
        "max_grad_norm": dice.choice([1, 100, None]),
    }
    parameters = [values(i, shape, dtype, seed).requires_grad_() for i, shape in enumerate(SHAPES)]
    parameters[3].detach().zero_()
    start, steps = [widened(each).copy() for each in parameters], []
    optimizer = LAMB([{"params": parameters[:1]}, {"params": parameters[1:]}], **options)
    for step in range(6):
        for i, each in enumerate(parameters):
            is_used = i == 0 or dice.random() < 0.8
            each.grad = values(i, each.shape, dtype, 100 + step) if is_used else None
        steps.append([None if p.grad is None else widened(p.grad).copy() for p in parameters])
        optimizer.step()
        np.testing.assert_array_equal(widened(parameters[0].grad), steps[-1][0])
        if step == 2:
            saved, optimizer = (
                copy.deepcopy(optimizer.state_dict()),
                LAMB([{"params": parameters[:1]}, {"params": parameters[1:]}]),
            )
            optimizer.load_state_dict(saved)
    for found, expected in zip(parameters, reference(start, steps, **options)):
        np.testing.assert_allclose(widened(found), expected, tolerance, tolerance)


@pytest.mark.parametrize("set_grad_none", [True, False])
def test_a_closure_and_zero_grad(set_grad_none):
    weight = torch.ones(4, requires_grad=True)
    optimizer = LAMB([weight], lr=0.5, set_grad_none=set_grad_none)
    assert optimizer.step() is None
    assert optimizer.step(lambda: weight.sum().backward() or 7) == 7
    assert weight.tolist() == pytest.approx([0.5] * 4)
    optimizer.zero_grad()
    assert (weight.grad is None) == set_grad_none


@pytest.mark.parametrize(
    "option", [{"lr": -1}, {"betas": (0.9, 1)}, {"eps": float("nan")}, {"max_grad_norm": -1}]
)
def test_a_bad_option_is_named(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} is "):
        LAMB([torch.ones(1)], **option)


def test_a_gradient_that_it_cannot_take_changes_nothing():
    good, bad = torch.ones(2), torch.ones(2, dtype=torch.float16)
    good.grad, bad.grad = good.clone(), bad.clone()
    with pytest.raises(ValueError, match="mixed_precision"):
        LAMB([{"params": [good]}, {"params": [bad]}]).step()
    assert good.tolist() == [1, 1]
