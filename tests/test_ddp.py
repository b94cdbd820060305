"""With `import perseus`, a DDP program gives what it gives on Gloo alone."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel as Ddp

from support import gpu
from support.ddp_programs import PROGRAMS, train
from support.groups import EXACT, HAS_BACKEND, TURNED_OFF, counting_rounds, raises, run_in_group
from support.jobs import ONE_RANK, TCP_HOSTS, THREE_RANKS, TWO_RANKS
from support.pool import environment
from support.training import network

KINDS = {
    "2 ranks": (TWO_RANKS, {}),
    "3 ranks": (THREE_RANKS, {}),
    "hosts": (TCP_HOSTS, EXACT),
    "GPU, NCCL": (THREE_RANKS, {**EXACT, **gpu.variables(seed=21)}),
}
FEW = ("plain", "join", "subgroups", "sparse", "find_unused_parameters")
CASES = [(kind, name) for kind in KINDS for name in (PROGRAMS if "ranks" in kind else FEW)]
STEPS_ASIDE = "perseus: DDP reduces this model's gradients without Perseus, because "


def counted(program):
    with counting_rounds() as rounds:
        return program(), len(rounds)


def assert_as_on_gloo(job, program, backends=("gloo",), is_served=True):
    expected = run_in_group(job, "gloo", functools.partial(counted, program), **TURNED_OFF)
    assert not any(rounds for _, rounds in expected)
    for backend in backends:
        found = run_in_group(job, backend, functools.partial(counted, program), **EXACT)
        assert [bool(rounds) for _, rounds in found] == [is_served] * job.size
        torch.testing.assert_close([each for each, _ in found], [each for each, _ in expected])


@pytest.mark.parametrize(("kind", "name"), CASES)
def test_the_same_weights_as_on_gloo(pools, kind, name):
    shape, variables = KINDS[kind]
    backends = ("gloo", "perseus") if HAS_BACKEND else ("gloo",)
    assert_as_on_gloo(pools[shape].configure(**variables), PROGRAMS[name], backends)


@pytest.fixture
def job(pools):
    return pools[TWO_RANKS].configure()


def lines_of(job, action):
    return [line for line in job.printed_by(action).splitlines() if STEPS_ASIDE in line]


def with_own_hook():
    def doubling(calls, bucket):
        calls.append(bucket.index())
        work = dist.all_reduce(bucket.buffer().mul_(2), async_op=True)
        return work.get_future().then(lambda future: future.value()[0])

    ddp, calls = Ddp(network()), []
    with raises(TypeError, "must be callable"):
        ddp.register_comm_hook(None, 3)
    ddp.register_comm_hook(calls, doubling)
    with raises(RuntimeError, "only be called once"):
        ddp.register_comm_hook(None, default_hooks.allreduce_hook)
    return train(ddp), calls


def with_builtin_hook():
    ddp = Ddp(network())
    ddp._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
    return train(ddp)


def with_all_delayed():
    model = torch.nn.Sequential(torch.nn.Linear(6, 6))
    model[0].bias.requires_grad = False
    weight = model[0].weight
    ddp = Ddp(
        model, delay_all_reduce_named_params=[("0.weight", weight)], param_to_hook_all_reduce=weight
    )
    return ddp._delay_all_reduce_all_params


def with_one_rank_turned_off():
    with environment(TURNED_OFF if dist.get_rank() == 0 else {}):
        return train(Ddp(network()))


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (with_own_hook, "it has a communication hook"),
        (with_builtin_hook, "it has a communication hook"),
        (with_all_delayed, "all its parameters are in delay_all_reduce_named_params"),
        (with_one_rank_turned_off, "Perseus is not imported, or is turned off, on rank 0"),
    ],
    ids=lambda each: getattr(each, "__name__", "2 ranks"),
)
def test_it_steps_aside_with_one_line(job, program, reason):
    lines = lines_of(job, lambda: assert_as_on_gloo(job, program, is_served=False))
    assert [line.partition(STEPS_ASIDE)[2] for line in lines] == [reason]


def test_between_hosts_buckets_are_smaller_but_not_for_the_users_hook(pools):
    def program():
        def noting(sizes, bucket):
            sizes.append(len(bucket.buffer()))
            return default_hooks.allreduce_hook(None, bucket)

        ours, theirs, sizes = Ddp(network(600, 6)), Ddp(network(600, 6), static_graph=True), []
        theirs.register_comm_hook(sizes, noting)
        return train(ours, range(3), width=600), train(theirs, range(3), width=600), sizes

    assert_as_on_gloo(pools[TCP_HOSTS].configure(**EXACT), program)


def test_a_lone_rank_is_left_alone(pools):
    job = pools[ONE_RANK].configure()
    [line] = lines_of(job, lambda: assert_as_on_gloo(job, PROGRAMS["no_sync"], is_served=False))
    assert line.endswith("its process group has one rank")


def test_the_users_group_is_theirs(job):
    def check():
        group = dist.group.WORLD
        ddp = Ddp(network())
        train(ddp, range(2))
        assert ddp.process_group is group is dist.group.WORLD
        assert dist.get_backend() == "cpu:gloo"
        before = group._get_backend(torch.device("cpu"))._get_sequence_number_for_group()
        train(ddp)
        assert group._get_backend(torch.device("cpu"))._get_sequence_number_for_group() == before
        total = torch.ones(1)
        dist.all_reduce(total)
        dist.barrier()
        assert total == 2

    run_in_group(job, "cpu:gloo", check)


@pytest.mark.recent_torch
def test_a_model_follows_its_new_group(pools):
    def program():
        ddp = Ddp(network())
        train(ddp, range(2))
        group = dist.new_group([0, 2])
        if dist.get_rank() != 1:
            ddp._update_process_group(group)
            train(ddp)
        return ddp.state_dict()

    assert_as_on_gloo(pools[THREE_RANKS].configure(), program)
