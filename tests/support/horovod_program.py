"""`python -m support.horovod_program MODULE FILE` saves what that Horovod API computes."""

import importlib
import inspect
import sys

import torch

from support.reference import values


def signatures(hvd, names):
    """Keyword-only parameters are left out: they cannot break a caller."""

    def describe(function):
        return [
            (name, each.default if isinstance(each.default, (int, float, type(None))) else "")
            for name, each in inspect.signature(function).parameters.items()
            if each.kind is not each.KEYWORD_ONLY
        ]

    return {name: describe(getattr(hvd, name)) for name in names}


def collectives(hvd):
    rank, results = hvd.rank(), {}
    for dtype in (torch.int32, torch.int64, torch.float32, torch.float64):
        own = values(rank, (5, 3), dtype)
        for op in ("Average", "Sum", "Min", "Max", "Product"):
            results[f"{op} {dtype}"] = hvd.allreduce(own, op=getattr(hvd, op))
        results[f"scaled {dtype}"] = hvd.allreduce(
            own, op=hvd.Sum, prescale_factor=0.5, postscale_factor=3.0
        )
        results[f"allgather {dtype}"] = hvd.allgather(own[: rank + 1])
        results[f"broadcast {dtype}"] = hvd.broadcast(own, 1)
    differentiable = {
        "allreduce": hvd.allreduce,
        "sum": lambda x: hvd.allreduce(x, op=hvd.Sum),
        "allgather": hvd.allgather,
        "broadcast": lambda x: hvd.broadcast(x, 2),
    }
    for name, call in differentiable.items():
        own = values(rank, (4, 2)).requires_grad_()
        result = call(own)
        result.backward(values(rank, result.shape, seed=1))
        results[f"gradient of {name}"] = own.grad
    return results


def training(hvd, passes, **options):
    torch.manual_seed(hvd.rank())
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    optimizer = hvd.DistributedOptimizer(
        torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9),
        model.named_parameters(),
        backward_passes_per_step=passes,
        **options,
    )
    hvd.broadcast_parameters(model.state_dict(), 0)
    for step in range(5):
        optimizer.zero_grad()
        for batch in values(hvd.rank(), (passes, 6, 4), seed=step):
            model(batch).square().mean().backward()
        optimizer.step()
    return model.state_dict()


def main(module, path, *function_names):
    hvd = importlib.import_module(module)
    hvd.init()
    tensors = {
        **collectives(hvd),
        "plain": training(hvd, 1),
        "accumulated sums": training(hvd, 3, op=hvd.Sum),
        "predivided": training(hvd, 2, gradient_predivide_factor=4.0),
    }
    places = [hvd.rank(), hvd.local_rank(), hvd.local_size(), hvd.cross_rank(), hvd.cross_size()]
    facts = {
        "places": places,
        "ops": [hvd.Average, hvd.Sum, hvd.Min, hvd.Max, hvd.Product],
        **signatures(hvd, function_names),
    }
    everyone = hvd.allgather_object((tensors, facts))
    if hvd.rank() == 0:
        torch.save(list(zip(*everyone)), path)


if __name__ == "__main__":
    main(*sys.argv[1:])
