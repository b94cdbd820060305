"""Gradients that arrive by compiled code, or at parameters that have changed since wrapping."""

import gc
import importlib
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

import perseus
import perseus.torch.horovod as hvd
from support.jobs import TWO_RANKS
from support.own_passes import SEVERAL_BUCKETS, Ending
from support.reference import values
from support.training import loss_of, matches_one_process, network, sgd

ENDINGS = ["no edit", "clip norm", "clamp", "synchronize, clamp"]


@pytest.fixture
def job(pools):
    return pools[TWO_RANKS].configure(**SEVERAL_BUCKETS)


if torch.__version__ >= "2.5":

    @pytest.mark.parametrize("how", ENDINGS)
    @matches_one_process
    def test_compiled_autograd(side, how):
        model, ending = network(depth=2), Ending(how, side)
        optimizer = side.wrap(sgd(model), model)

        def backward(inputs):
            model(inputs).square().mean().backward()

        config = importlib.import_module("torch._dynamo.config")  # a name would be pickled
        with config.patch(compiled_autograd=side.is_distributed):
            if side.is_distributed:
                backward = torch.compile(backward, backend="aot_eager")
            for step in range(3):
                batch = values(0, (hvd.size(), 4, 6), seed=step)
                optimizer.zero_grad()
                backward(batch[hvd.rank()] if side.is_distributed else batch)
                ending.step(model, optimizer)
        torch.compiler.reset()
        return model.state_dict()

    @matches_one_process
    def test_a_compiled_step_does_not_trace_perseus(side):
        model, traced = network(depth=1), []
        optimizer = side.wrap(sgd(model), model)

        def update():
            optimizer.step()
            optimizer.zero_grad()

        if side.is_distributed:
            update = torch.compile(update, backend="eager")
        with torch._dynamo.convert_frame.register_bytecode_hook(
            lambda code, _: traced.append(Path(code.co_filename))
        ):
            for step in range(3):
                side.mean(loss_of(model, step)).backward()
                update()
        torch._dynamo.reset()
        assert bool(traced) == side.is_distributed
        assert not {each for each in traced if Path(perseus.__file__).parent in each.parents}
        return model.state_dict()


@pytest.mark.parametrize("how", ENDINGS)
@pytest.mark.parametrize("lazy", ["all layers", "the first", "one that is used later"])
@matches_one_process
def test_lazy_layers(side, lazy, how):
    torch.manual_seed(0)
    last = nn.LazyLinear(6) if lazy == "all layers" else nn.Linear(6, 6)
    model, ending = nn.Sequential(nn.LazyLinear(6), nn.Tanh(), last), Ending(how, side)
    optimizer = side.wrap(sgd(model), model)
    for step in range(4):
        loss = side.mean(loss_of(last if "later" in lazy and step < 2 else model, step))
        optimizer.zero_grad()
        loss.backward()
        ending.step(model, optimizer)
    return model.state_dict()


def convert(model, optimizer):
    model.to(torch.float64 if model[0].weight.dtype is torch.float32 else torch.float32)


def assign_data(model, optimizer):
    for parameter in model.parameters():
        parameter.data = parameter.data / 2


def replace_one(model, optimizer):
    model[0].weight = optimizer.param_groups[0]["params"][0] = nn.Parameter(model[0].weight / 2)


def replace_all(model, optimizer):
    model.load_state_dict({key: each / 2 for key, each in model.state_dict().items()}, assign=True)
    optimizer.param_groups[0]["params"] = list(model.parameters())


def swap_one(model, optimizer):
    torch.utils.swap_tensors(model[0].weight, nn.Parameter(model[0].weight.detach() / 2))


def convert_by_swapping(model, optimizer):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        convert(model, optimizer)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


CHANGES = [convert, assign_data, replace_one, replace_all]
CHANGES += [swap_one, convert_by_swapping] * hasattr(torch.utils, "swap_tensors")


@pytest.mark.parametrize("how", ENDINGS)
@pytest.mark.parametrize("change", CHANGES)
@matches_one_process
def test_parameters_that_change_between_steps(side, change, how):
    model, ending = network(), Ending(how, side)
    optimizer = side.wrap(torch.optim.SGD(model.parameters(), lr=0.1), model)
    for step in range(4):
        if step in (0, 2):
            change(model, optimizer)
        optimizer.zero_grad()
        side.mean(loss_of(model, step, dtype=model[0].weight.dtype)).backward()
        ending.step(model, optimizer)
    return model.float().state_dict()


@matches_one_process
def test_a_parameter_that_is_replaced_by_a_larger_one_is_freed(side):
    model, retired = nn.ParameterList([values(0, (4, 6))]), []
    optimizer = side.wrap(sgd(model), model)
    for step in range(8):
        if step % 2:
            retired.append(weakref.ref(model[0]))
            optimizer.state.pop(model[0])
            larger = nn.Parameter(torch.cat([model[0], model[0][:2] / 2]))
            model[0] = optimizer.param_groups[0]["params"][0] = larger
        optimizer.zero_grad()
        side.mean(loss_of(lambda x: (x @ model[0].T).tanh() @ model[0] / 4, step)).backward()
        optimizer.step()
    gc.collect()
    assert [each() is None for each in retired] == [True] * 4
    return model.state_dict()
