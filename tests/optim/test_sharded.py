"""ShardedOptimizer gives what the plain optimizer gives in one process on the whole batch."""

import copy
import functools
import io

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import perseus.torch.horovod as hvd
from perseus.torch.optim import LAMB, ShardedOptimizer
from support import gpu
from support.jobs import FOUR_RANKS, ONE_RANK, TCP_HOSTS, THREE_RANKS, TWO_RANKS
from support.training import OneProcess, compare_with_one_process, loss_of, network, sgd, train

# A weight of this width is scattered, and no number of ranks divides it.
WIDE = 257
EXACT = {"PERSEUS_ALLREDUCE_DTYPE": "1"}
KINDS = {
    "2 ranks": (TWO_RANKS, {}),
    "3 ranks": (THREE_RANKS, {}),
    "4 ranks": (FOUR_RANKS, {}),
    "hosts": (TCP_HOSTS, EXACT),
    "GPU, NCCL": (THREE_RANKS, {**EXACT, **gpu.variables(seed=31, lazy=1)}),
}
# Adam divides by the gradient's size, which would blow up the rounding of those near zero.
OPTIMIZERS = {
    "SGD": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.01),
    "Adam": functools.partial(torch.optim.Adam, lr=0.01, eps=1e-4, amsgrad=True),
    "AdamW": functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-4),
    "LAMB": functools.partial(LAMB, lr=0.01, eps=1e-4, weight_decay=0.1, max_grad_norm=0.01),
}
OTHERS = ("Adamax", "Adagrad", "Adadelta", "RMSprop", "NAdam", "RAdam", "ASGD", "Rprop")


def wrap(side, optimizer, model, **options):
    if not side.is_distributed:
        return optimizer
    return ShardedOptimizer(optimizer, model.named_parameters(), **options)


def outcome(model, optimizer):
    return model.state_dict(), optimizer.state_dict()["state"]


@pytest.fixture
def job(pools):
    return pools[THREE_RANKS].configure()


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("kind", KINDS)
def test_with_groups_clipping_and_a_scheduler(pools, kind, name):
    def program(side):
        model = network(WIDE)
        groups = [{"params": model[0].parameters(), "lr": 0.02}, {"params": model[1:].parameters()}]
        plain = OPTIMIZERS[name](groups)
        scheduler = torch.optim.lr_scheduler.StepLR(plain, 2, 0.5)
        optimizer, norms = wrap(side, plain, model), []
        for step in range(5):
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            side.mean(loss_of(model, step, WIDE)).backward()
            norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), 0.05)))
            optimizer.step()
            scheduler.step()
        assert min(norms) > 0.05
        return outcome(model, optimizer), norms

    shape, variables = KINDS[kind]
    compare_with_one_process(pools[shape].configure(**variables), program, rtol=1e-4, atol=1e-5)


@pytest.mark.oldest
def test_after_torch_compile(pools):
    def program(side):
        model = network(WIDE)
        plain = OPTIMIZERS["AdamW"](model.parameters())
        forward = torch.compile(model, backend="eager")
        optimizer = wrap(side, plain, model)
        for step in range(3):
            optimizer.zero_grad()
            side.mean(loss_of(forward, step, WIDE)).backward()
            optimizer.step()
        held = sum(state["exp_avg"].numel() for state in optimizer.state.values())
        assert side.is_distributed == (held < sum(each.numel() for each in model.parameters()))
        return outcome(model, optimizer)

    compare_with_one_process(pools[TWO_RANKS].configure(), program, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", OTHERS)
def test_the_other_optimizers_of_torch(job, name):
    def program(side):
        model = nn.Sequential(nn.PReLU(), network()).double()
        model.scalar = nn.Parameter(torch.tensor(0.5, dtype=torch.float64))
        optimizer = wrap(side, getattr(torch.optim, name)(model.parameters()), model)
        for step in range(3):
            optimizer.zero_grad()
            side.mean(loss_of(lambda x: model(x) * model.scalar, step, 6, torch.float64)).backward()
            optimizer.step()
        return outcome(model, optimizer)

    compare_with_one_process(job, program)


def test_each_rank_keeps_its_share_and_gets_only_its_share(job):
    def count():
        model = nn.Sequential(network(WIDE, 2), nn.Linear(WIDE, 3), nn.Linear(3, WIDE))
        optimizer = ShardedOptimizer(torch.optim.AdamW(model.parameters()))
        for step in range(2):
            optimizer.zero_grad()
            loss_of(model, step, WIDE)(hvd.rank()).backward()
            optimizer.step()
        tensors = [each for state in optimizer.state.values() for each in state.values()]
        own = sum(each.untyped_storage().nbytes() for each in tensors)
        whole = 2 * sum(each.nbytes for each in model.parameters())
        return own / whole, float(model[0][0].weight.grad.count_nonzero()) / WIDE**2

    assert job.run(count) == [pytest.approx((1 / 3, 1 / 3), rel=0.01)] * 3


@pytest.mark.parametrize("passes_declared", [1, 2])
def test_several_passes_a_step_and_whole_gradients(job, passes_declared):
    def program(side):
        model = network(WIDE)
        optimizer = wrap(side, sgd(model), model, backward_passes_per_step=passes_declared)
        for step in range(6):
            side.mean(loss_of(model, step, WIDE)).backward()
            if step == 3 and side.is_distributed:
                optimizer.synchronize()
            if step == 3:
                grads = [each.grad.clone() for each in model.parameters()]
                nn.utils.clip_grad_norm_(model.parameters(), 1e-4, "inf")
            if step % 2:
                optimizer.step()
        return outcome(model, optimizer), grads

    compare_with_one_process(job, program)


def test_parameters_that_are_unused_repeated_added_or_not_in_row_order(job):
    def program(side):
        model, extra = network(WIDE, 4), nn.Linear(WIDE, WIDE)
        model[4].weight.data = model[4].weight.data.t().contiguous().t()
        optimizer = wrap(side, sgd(model), model)

        def loss(step, rank):
            def function(inputs):
                hidden = model[0](inputs) if (rank + step) % 2 else inputs.requires_grad_()
                for _ in range(2):
                    hidden = checkpoint(model[2:6], hidden, use_reentrant=True)
                return extra(hidden) if step >= 2 else hidden

            return loss_of(function, step, WIDE)(rank)

        for step in range(5):
            if step == 2:
                optimizer.add_param_group({"params": extra.parameters()})

            def closure(step=step):
                optimizer.zero_grad()
                side.mean(functools.partial(loss, step)).backward()

            optimizer.step(closure)
        assert model[6].weight.grad is None
        return outcome(model, optimizer), extra.state_dict()

    compare_with_one_process(job, program)


@pytest.mark.recent_torch
def test_all_ranks_skip_a_step_that_overflows_in_one_ranks_share(job):
    def program(side):
        model, scaler = network(WIDE), torch.amp.GradScaler("cpu")
        optimizer = wrap(side, sgd(model), model)
        for step in range(4):
            optimizer.zero_grad()
            spike = model[0].weight[0, 0] * (torch.inf if step == 2 else 0)
            scaler.scale(side.mean(loss_of(model, step, WIDE)) + spike).backward()
            scaler.step(optimizer)
            scaler.update()
        return outcome(model, optimizer), scaler.get_scale()

    compare_with_one_process(job, program)


def test_hooks_and_replaced_gradients(job):
    def program(side):
        model, averages = network(WIDE), []
        plain = sgd(model)
        plain.register_step_post_hook(lambda *_: averages.append(model[0].weight.detach().clone()))
        optimizer = wrap(side, plain, model)
        groups = optimizer.param_groups
        optimizer.register_step_pre_hook(
            lambda *_: nn.utils.clip_grad_norm_(groups[0]["params"], 0.01) * 0 or None
        )
        for step in range(3):
            optimizer.zero_grad()
            for _ in range(2):
                side.mean(loss_of(model, step, WIDE)).backward()
                for parameter in model.parameters():
                    parameter.grad = parameter.grad / 2
            optimizer.step()
        if side.is_distributed:
            side.mean(loss_of(model, 0, WIDE)).backward()
            model[0].weight.grad = model[0].weight.grad + 1
            with pytest.raises(RuntimeError, match=r"'0.weight' was replaced .*synchronize"):
                optimizer.step()
            saved = optimizer.state_dict()
            saved["state"][0]["momentum_buffer"] = torch.zeros(WIDE + 1, WIDE)
            with pytest.raises(ValueError, match=r"momentum_buffer of parameter 0 has shape \[258"):
                optimizer.load_state_dict(saved)
        return outcome(model, optimizer), averages

    compare_with_one_process(job, program)


def test_the_nan_check(pools):
    def check():
        model = network(WIDE)
        optimizer = ShardedOptimizer(sgd(model), model.named_parameters())
        spike = model[2].weight[0, 0] * (torch.nan if hvd.rank() == 2 else 0)
        (loss_of(model, 0, WIDE)(hvd.rank()) + spike).backward()
        with pytest.raises(hvd.NonFiniteGradientError, match=r"'2.weight', from rank 2$"):
            optimizer.step()

    pools[THREE_RANKS].configure(PERSEUS_ALLREDUCE_NANCHECK="1").run(check)


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_a_checkpoint_moves_between_sizes_and_the_plain_optimizer(pools, name):
    def resume(saved, steps, make_loss, shards=True):
        model = network(WIDE)
        optimizer = OPTIMIZERS[name](model.parameters())
        optimizer = ShardedOptimizer(optimizer, model.named_parameters()) if shards else optimizer
        if saved and not (shards and hvd.rank()):
            weights, state = torch.load(io.BytesIO(saved))
            model.load_state_dict(weights)
            optimizer.load_state_dict(state)
        for step in steps:
            if shards:  # the second time, each rank has its share, and must keep it
                hvd.broadcast_parameters(model.state_dict(), 0)
                hvd.broadcast_optimizer_state(optimizer, 0)
            optimizer.zero_grad()
            make_loss(loss_of(model, step, WIDE)).backward()
            optimizer.step()
        torch.save((model.state_dict(), optimizer.state_dict()), stream := io.BytesIO())
        return stream.getvalue()

    def of_rank(loss):
        return sum(map(loss, range(hvd.rank(), 12, hvd.size()))) * hvd.size() / 12

    def of_all(loss):
        return sum(map(loss, range(12))) / 12

    saved = None
    for turn, shape in enumerate((TWO_RANKS, THREE_RANKS, None, FOUR_RANKS, ONE_RANK)):
        steps = range(2 * turn, 2 * turn + 2)
        if shape:
            saved = pools[shape].configure().run(resume, saved, steps, of_rank)[-1]
        else:
            saved = resume(saved, steps, of_all, False)
    found, expected = (
        torch.load(io.BytesIO(each)) for each in (saved, resume(None, range(10), of_all, False))
    )
    assert found[1].pop("param_groups") == expected[1].pop("param_groups")
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "variable",
    ["PERSEUS_DOWNSAMPLE_N_ELEMENTS", "PERSEUS_ACCUMULATE_N_STEPS", "PERSEUS_ALLREDUCE_DTYPE"],
)
def test_lossy_settings_give_what_they_give_unsharded(pools, variable):
    def compare():
        results = []
        for distribute in (ShardedOptimizer, hvd.DistributedOptimizer):
            model = network(WIDE)
            optimizer = distribute(sgd(model), model.named_parameters())
            for step in range(4):
                optimizer.zero_grad()
                loss_of(model, step, WIDE)(hvd.rank()).backward()
                optimizer.step()
            results.append(outcome(model, optimizer))
        torch.testing.assert_close(*results)

    pools[TWO_RANKS].configure(**{variable: "0" if "DTYPE" in variable else "2"}).run(compare)


def test_what_cannot_be_sharded_is_refused(job):
    class Normalising(torch.optim.SGD):
        def step(self):
            return super().step()

    class Declared(Normalising):
        is_elementwise = True

    def check():
        model = network()
        for kind in (torch.optim.LBFGS, torch.optim.SparseAdam, Normalising):
            with pytest.raises(ValueError, match=f"{kind.__name__} cannot be sharded"):
                ShardedOptimizer(kind(model.parameters(), lr=0.1))
        with pytest.raises(ValueError, match="Adasum cannot be sharded"):
            ShardedOptimizer(sgd(model), op=hvd.Adasum)
        with pytest.raises(ValueError, match="has gaps"):
            ShardedOptimizer(torch.optim.SGD([nn.Parameter(torch.ones(4)[::2])], lr=1))
        parameters = list(model.parameters())[:: -1 if hvd.rank() == 1 else 1]
        optimizer = ShardedOptimizer(Declared(parameters, lr=0.1), model.named_parameters())
        with pytest.raises(TypeError, match="use its state_dict"):
            copy.deepcopy(optimizer)
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(hvd.MismatchError, match="the order or the layout of the parameters"):
            train(OneProcess(), model, optimizer, [0])
        torch.testing.assert_close(model.state_dict(), before)

    job.run(check)
