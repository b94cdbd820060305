"""What Perseus takes from torch's private side. A test here fails when torch has moved it."""

import contextlib
import datetime
import gc
import inspect

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from perseus.torch.compat import (
    autograd,
    distributed,
    dynamo,
    grad_access,
    grad_scaler,
    loading,
    names,
    profiler,
)
from perseus.torch.compat.grad_access import Access
from perseus.torch.optim import extensions, grad_scaling
from support import warm
from support.groups import HAS_BACKEND, TURNED_OFF, run_in_group
from support.jobs import TWO_RANKS
from support.own_passes import HAS_SCALER
from support.processes import Processes


@pytest.fixture
def weight():
    return nn.Parameter(torch.ones(3))


class Observer:
    def __init__(self):
        self.events = []
        autograd.observe(self.begin)

    def begin(self, backward):
        self.events.append("begin")
        backward.exits.push(lambda failure, *_: self.events.append(failure or "end"))


def test_a_load_is_seen_once_for_the_whole_module():
    class Watcher(list):
        def note(self, tensors):
            self.append(list(map(id, tensors)))

    watcher, model = Watcher(), nn.Sequential(nn.Linear(2, 2))
    loading.observe(watcher.note)
    assert not model.load_state_dict(model.state_dict()).missing_keys
    assert watcher == [list(map(id, model.parameters()))]


def test_the_profiler_tells_when_it_starts_and_a_range_ends_with_its_future(monkeypatch):
    kind, events = torch.autograd.profiler.profile, []
    for method in ("_start_trace", "__exit__"):
        monkeypatch.setattr(kind, method, getattr(kind, method))  # put back afterwards
    profiler.follow(lambda: events.append("start"), lambda: events.append("stop"))
    with torch.profiler.profile() as found:
        future = profiler.open_range("open")
        with torch.profiler.record_function("inside"):
            events.append("inside")
        future.set_result(None)
    ends = {each.name: each.time_range.end for each in found.events()}
    assert events == ["start", "inside", "stop"] and ends["open"] >= ends["inside"]


def test_only_an_outermost_backward_is_a_pass(weight):
    observer = Observer()
    checkpoint(torch.sin, weight * 2, use_reentrant=True).sum().backward()
    torch.autograd.grad(weight.sum(), weight)
    weight.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        weight.sum().backward()
    autograd.unobserve(observer.begin)
    torch.ones(1, requires_grad=True).backward()
    assert observer.events == ["begin", "end", "begin", ZeroDivisionError]


def test_hooks_can_tell_the_running_pass(weight):
    def hook(_):
        seen.append((autograd.current().accumulates, autograd.is_in_layer_hook()))
        autograd.queue_callback(lambda: seen.append("end"))

    autograd.install()
    seen, hidden = [], weight + 1
    hidden.register_hook(hook)
    torch.autograd.grad((hidden + 1).sum(), weight)
    weight.register_hook(hook)
    weight.sum().backward()
    assert seen == [(False, False), "end", (True, True), "end"]
    assert autograd.current() is None


def test_parameter_hooks_come_last_and_outlast_a_swap(weight):
    seen = []
    hooks = [autograd.ParameterHook(weight, lambda _, x=x: seen.append(x), x == 3) for x in (1, 3)]
    weight.register_hook(lambda _: seen.append(0))
    weight.register_post_accumulate_grad_hook(lambda _: seen.append(2))
    if hasattr(torch.utils, "swap_tensors"):
        torch.utils.swap_tensors(weight, nn.Parameter(torch.zeros(3)))
    autograd.HookSet(hooks).refresh()
    weight.sum().backward()
    for hook in hooks:
        hook.remove()
    weight.sum().backward()
    assert seen == [0, 1, 2, 3, 0, 2]


def test_a_watch_tells_the_kinds_of_access_apart(weight):
    def kinds(action):
        weight._grad, seen[:] = torch.ones(3), []
        action()
        return set(seen)

    def watcher(_, access):
        seen.append(access)

    seen, module = [], nn.ParameterList([weight])
    optimizer = torch.optim.SGD([weight], lr=1)
    grad_access.watch(watcher, {id(weight)})
    try:
        assert kinds(lambda: weight.grad) == {Access.OTHER}
        assert kinds(lambda: nn.utils.clip_grad_norm_(weight, 1)) == {Access.CLIP}
        assert kinds(lambda: nn.utils.clip_grad_value_(weight, 1)) == {Access.CLIP}
        assert kinds(module.zero_grad) == kinds(optimizer.zero_grad) == {Access.DROP}
        assert kinds(lambda: grad_access.put(weight, grad_access.get(weight) * 2)) == set()
        assert weight.grad.tolist() == [2] * 3
    finally:
        grad_access.unwatch(watcher)


def test_a_gradient_of_another_type(weight):
    grad_access.put(weight, torch.ones(3, dtype=torch.float64))
    assert weight.grad.dtype is torch.float64


@pytest.mark.parametrize("hold", [lambda grad: grad, lambda grad: grad[1:], torch.Tensor.numpy])
def test_whether_the_program_holds_a_gradient(weight, hold):
    (weight * 2).sum().backward()
    held = hold(weight.grad)
    assert grad_access.is_held(weight, 0)
    del held
    assert not grad_access.is_held(weight, 0)


class Recorder(extensions.OptimizerExtension):
    order = extensions.Order.DISTRIBUTION

    def __init__(self):
        self.events = []

    def before_inspection(self, scaler):
        self.events.append("inspection")

    @contextlib.contextmanager
    def unscaling(self):
        self.events.append("unscaling")
        yield


if HAS_SCALER:

    @pytest.mark.parametrize("unscales", [False, True])
    def test_a_grad_scaler_calls_the_extensions_once_in_a_step(weight, unscales):
        optimizer, recorder = torch.optim.SGD([weight], lr=1), Recorder()
        extensions.add(optimizer, recorder)
        grad_scaling.install()
        scaler = torch.amp.GradScaler("cpu")
        for most in (8, 4):
            grad_scaler.bound(scaler, 1, most)
            scaled = scaler.scale(weight.sum())
            assert scaler.get_scale() == most
            scaled.backward()
            if unscales:
                scaler.unscale_(optimizer)
                grad_scaler.abandon_step(scaler)
                scaler.unscale_(optimizer)  # which would raise otherwise
            scaler.step(optimizer)
            scaler.update()
        assert recorder.events == ["inspection", "unscaling"] * 2 * (1 + unscales)

    @pytest.mark.parametrize("loss", [1.0, float("inf")])
    def test_a_grad_scaler_leaves_the_unscaling_to_a_step_that_claims_it(weight, loss):
        class Claiming(torch.optim.SGD):
            def step(self):
                setattr(self, names.HANDLES_SCALING, False)
                with grad_scaler.as_if_fused(self) as is_finite:
                    return is_finite, weight.grad[0].item()

        optimizer, scaler = Claiming([weight], lr=1), torch.amp.GradScaler("cpu")
        setattr(optimizer, names.HANDLES_SCALING, True)
        scaler.scale(weight.sum() * loss).backward()
        assert scaler.step(optimizer) == (loss == 1, loss)


def test_step_hooks_can_be_ordered_and_are_not_doubled(weight):
    class Own(torch.optim.SGD):
        def step(self):
            super().step()

    names.mark_hooked(Own.step)
    torch.optim.SGD([weight], lr=1)  # torch hooks a class's step at its first instance
    optimizer, seen = Own([weight], lr=1), []
    before = [optimizer.register_step_pre_hook(lambda *_, x=x: seen.append(x)) for x in (1, 0)]
    after = [optimizer.register_step_post_hook(lambda *_, x=x: seen.append(x)) for x in (3, 2)]
    names.make_innermost(optimizer, before[0].id, after[1].id)
    optimizer.step()
    assert seen == [0, 1, 2, 3] and len(names.step_pre_hooks(optimizer)) == 2


def test_the_names_for_tensors():
    sparse = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (2,), check_invariants=True)
    assert names.indices(sparse).tolist() == [[1, 1]] and names.nnz(sparse) == 2
    assert names.values(sparse).tolist() == [2, 3]
    assert names.version(torch.ones(1).add_(1)) == 1
    assert isinstance(nn.LazyBatchNorm1d(), names.BatchNorm)
    assert hasattr(torch._C, "_cuda_getCurrentRawStream") or not torch.version.cuda

    xs = names.foreach_div(names.foreach_mul(names.foreach_add([torch.ones(4)], 1), 3), 2)
    names.foreach_add_(xs, 1)
    names.foreach_mul_(xs, 2)
    names.foreach_addcmul_(xs, [torch.ones(4)], [torch.ones(4)])
    names.foreach_sqrt_(xs)
    assert names.foreach_norm(xs)[0] == 6


def test_the_compiler_keeps_out_of_perseus_and_keeps_step_hooks(pools):
    def compile_some():
        def backend(graph, _):
            traced.extend(str(node.target) for node in graph.graph.nodes)
            return graph

        traced, seen, untraced = [], [], dynamo.untraced(lambda x: x.cos())
        from perseus.torch.reducer.residual import finite_marks

        torch.compile(lambda x: finite_marks([untraced(x.sin())]), backend=backend)(torch.ones(2))
        assert "sin" in traced and not {"cos", "sum"} & set(traced)
        optimizer = torch.optim.Adam([nn.Parameter(torch.ones(1))])
        optimizer.register_step_pre_hook(lambda *_: seen.append(None))
        optimizer.step()
        assert len(seen) == 1

    pools[TWO_RANKS].configure().run(compile_some)


def test_the_inside_of_groups_and_of_ddp(pools):
    def look():
        group, cpu = dist.group.WORLD, torch.device("cpu")
        assert distributed.backends_of(group) == {"gloo"}
        assert distributed.store_of(group).add(f"rank {dist.get_rank()}", 2) == 2
        assert distributed.timeout_of(group, cpu) == datetime.timedelta(seconds=47)
        assert distributed.backend_for(group, "cpu") == "gloo"
        assert distributed.all_groups() == [group] and not distributed.may_have_connected(group)
        dist.all_reduce(torch.ones(1))
        assert distributed.may_have_connected(group)
        assert hasattr(group, "_get_sequence_number_for_group")

        ddp, sizes = nn.parallel.DistributedDataParallel(nn.Linear(300, 300)), []
        model = distributed.DdpModel(ddp)
        assert model.parameters() == list(ddp.parameters())
        assert not (model.has_run or model.is_under_join or model.is_static_start)

        def hook(state, bucket):
            state.append(len(bucket.buffer()))
            return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(first)

        def first(future):
            return future.value()[0]

        model.renew_buckets(1024)
        model.check_hook(hook)
        model.set_hook(sizes, hook)
        model.record_hook(sizes, hook)
        with ddp.join(divide_by_initial_world_size=False):
            assert distributed.DdpModel(ddp).averages_over_active
            ddp(torch.ones(300)).sum().backward()
        assert distributed.DdpModel(ddp).has_run and sum(sizes) == 300 * 301
        assert ddp._get_ddp_logging_data()["comm_hook"] == hook.__qualname__
        del ddp, model
        gc.collect()

    run_in_group(pools[TWO_RANKS].configure(), "gloo", look, seconds=47, **TURNED_OFF)


def test_wrapped_functions_still_serve_gloo(pools):
    def look():
        if not HAS_BACKEND:
            return
        from perseus.torch.ddp.backend import redirects

        c10d, group = dist.distributed_c10d, dist.group.WORLD
        before = c10d._set_pg_timeout, dist.monitored_barrier
        redirects.install()
        assert before == (c10d._set_pg_timeout, dist.monitored_barrier)
        assert "wait_all_ranks" in inspect.signature(dist.monitored_barrier).parameters
        c10d._set_pg_timeout(timeout := datetime.timedelta(seconds=48))
        assert distributed.timeout_of(group, torch.device("cpu")) == timeout
        dist.monitored_barrier(wait_all_ranks=True)

    run_in_group(pools[TWO_RANKS].configure(), "gloo", look)


@pytest.mark.parametrize("asker", ["another process", "the parent"])
def test_a_loaders_worker_ends_only_on_its_parents_sigterm(asker):
    program = f"""if True:
        import multiprocessing, os, subprocess, torch
        from perseus.torch.compat import data_loader
        data_loader.shield_workers()
        batches = iter(torch.utils.data.DataLoader(range(99), num_workers=1))
        next(batches)
        [worker] = multiprocessing.active_children()
        if {asker == "the parent"}:
            worker.terminate()
            worker.join(30)
            assert worker.exitcode == 0
        else:
            subprocess.run(f"kill {{worker.pid}}", shell=True, check=True)
            assert len(list(batches)) == 98
    """
    Processes([[warm.python(), "-c", program]]).succeed()
