"""The sharded optimizer of a model that is partly on the host."""

import pytest
import torch
from torch import nn

from perseus.torch.optim import LAMB, ShardedOptimizer
from support import gpu
from support.jobs import GPU_KINDS
from support.training import loss_of, matches_one_process, network, sgd

WIDTH = 260  # a weight is then large enough to be scattered, and a bias is not

OPTIMIZERS = {
    "SGD": sgd,
    "LAMB": lambda model: LAMB(model.parameters(), eps=1e-3, max_grad_norm=0.1),
}


@pytest.fixture(scope="module", params=["GPU, NCCL, 3 ranks, 12 lanes", "GPU, CPU-Reduce, 2 ranks"])
def kind_of_job(request):
    return GPU_KINDS[request.param]


@pytest.mark.parametrize("edit", [None, "clip", "synchronize, clamp"])
@pytest.mark.parametrize("name", OPTIMIZERS)
@matches_one_process
def test_parameters_on_both(side, name, edit):
    with gpu.float64_on_host() as to_host:
        model = network(WIDTH)
        to_host(model[2:4])
        optimizer = OPTIMIZERS[name](model)
        if side.is_distributed:
            optimizer = ShardedOptimizer(optimizer, model.named_parameters())

        def forward(inputs):
            return model[4:](model[2:4](to_host(model[:2](inputs))).to(inputs))

        for step in range(3):
            optimizer.zero_grad()
            side.mean(loss_of(forward, step, WIDTH)).backward()
            if edit == "clip":
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            elif edit:
                if side.is_distributed:
                    optimizer.synchronize()
                for parameter in model.parameters():
                    parameter.grad.clamp_(-0.001, 0.001)
            optimizer.step()
        state = optimizer.state_dict()["state"]
    found = [state[index][key] for index in sorted(state) for key in sorted(state[index])]
    moments = filter(torch.is_tensor, found)
    return [each.detach().to("cpu", torch.float32) for each in (*model.parameters(), *moments)]
