import pytest
import torch
from torch import nn

import perseus.torch.horovod as hvd
from support import gpu
from support.jobs import ONE_RANK, TCP_HOSTS, THREE_RANKS
from support.pool import on_every_rank
from support.training import OneOfTheRanks, loss_of, network, sgd, train

KINDS = {
    "1 rank": (ONE_RANK, {}),
    "one host": (THREE_RANKS, {}),
    "one host, FP16": (THREE_RANKS, {"PERSEUS_ALLREDUCE_DTYPE": "0"}),
    "hosts": (TCP_HOSTS, {}),
    "hosts, flat": (TCP_HOSTS, {"PERSEUS_ALLREDUCE_MODE": "0", "PERSEUS_ALLREDUCE_DTYPE": "1"}),
    "GPU, NCCL, FP16": (THREE_RANKS, {"PERSEUS_ALLREDUCE_DTYPE": "0", **gpu.variables(seed=7)}),
    "GPU, NCCL, FP32": (THREE_RANKS, {"PERSEUS_ALLREDUCE_DTYPE": "1", **gpu.variables(lazy=1)}),
    "GPU, CPU-Reduce": (THREE_RANKS, gpu.variables(nccl=False)),
}


@pytest.fixture(scope="module", params=KINDS)
def kind_of_job(request):
    shape, variables = KINDS[request.param]
    return shape, {"PERSEUS_ALLREDUCE_NANCHECK": "1", **variables}


def spoil_on_last_rank(parameter, value):
    def spoil(grad):
        grad = grad.clone()
        if hvd.rank() == hvd.size() - 1:
            grad.view(-1)[-1] = value
        return grad

    return parameter.register_hook(spoil)


def flat_weights(model):
    return nn.utils.parameters_to_vector(model.parameters())


@pytest.mark.parametrize("value", ["nan", "-inf"])
@pytest.mark.parametrize(("good_steps", "width"), [(0, 6), (2, 6), (2, 500)])
@on_every_rank
def test_it_names_the_parameter_and_the_rank(value, good_steps, width):
    model, side = network(width), OneOfTheRanks()
    optimizer = side.wrap(sgd(model), model)
    train(side, model, optimizer, range(good_steps), width=width)
    before = flat_weights(model)
    hook = spoil_on_last_rank(model[2].weight, float(value))
    with pytest.raises(hvd.NonFiniteGradientError) as error:
        train(side, model, optimizer, [0], width=width)
    assert str(error.value).splitlines()[1:] == [f"  '2.weight', from rank {hvd.size() - 1}"]
    assert torch.equal(flat_weights(model), before)
    hook.remove()
    train(side, model, optimizer, [0], width=width)
    assert not torch.equal(flat_weights(model), before)


@on_every_rank
def test_a_large_finite_gradient_passes():
    model, side = network(), OneOfTheRanks()
    spoil_on_last_rank(model[2].bias, 1e30)
    train(side, model, side.wrap(sgd(model), model), [0])
    assert model[2].bias.grad[-1] == pytest.approx(1e30 / hvd.size(), rel=2**-10)


@on_every_rank
def test_a_step_that_the_loss_scaler_skips_does_not_raise():
    model = network()
    optimizer = OneOfTheRanks().wrap(sgd(model), model)
    has_cpu_scaler = hasattr(torch.amp, "GradScaler")
    scaler = torch.amp.GradScaler(model[0].bias.device.type) if has_cpu_scaler else None
    for step in range(3):
        before = flat_weights(model)
        with spoil_on_last_rank(model[0].bias, float("inf") if step == 1 else 0):
            optimizer.zero_grad()
            loss = loss_of(model, step)(hvd.rank())
            (scaler.scale(loss) if scaler else loss).backward()
        optimizer.synchronize()
        with optimizer.skip_synchronize():
            if scaler:
                scaler.step(optimizer)
                scaler.update()
            elif model[0].bias.grad.isfinite().all():
                optimizer.step()
        assert torch.equal(flat_weights(model), before) == (step == 1)
