"""What a state holds comes back from disk, at the same size bit for bit."""

import contextlib
import copy
import os
import signal
import threading

import numpy as np
import pytest
import torch
from torch import nn

import perseus.torch.horovod as hvd
from perseus.errors import CheckpointError
from perseus.torch.horovod.elastic import state as handlers
from perseus.torch.optim import ShardedOptimizer, mixed_precision
from support import gpu
from support.feed import Feed, assert_all_close, gradients_at
from support.jobs import THREE_RANKS, TWO_RANKS, on_hosts
from support.pool import environment
from support.reference import bits
from support.restarts import as_a_new_program, with_folder
from support.training import loss_of, network

WIDTH = 40
LOCAL = {"PERSEUS_LOCAL_STEPS": "8", "PERSEUS_ALLREDUCE_FUSION": "3", "PERSEUS_WIRE_BITS": "4"}
SETTINGS = {
    "4 bits": {"PERSEUS_WIRE_BITS": "4"},
    "automatic scale": {"PERSEUS_ALLREDUCE_GRADIENT_SCALE": "auto"},
    "accumulation": {"PERSEUS_ACCUMULATE_N_STEPS": "4", "PERSEUS_WIRE_BITS": "8"},
    "downsampling": {"PERSEUS_DOWNSAMPLE_N_ELEMENTS": "4"},
    "PowerSGD": {"AIAK_POWERSGD_COMPRESSION": "1", "AIAK_START_COMPRESS_ITER": "2"},
    "local steps": LOCAL,
}


@pytest.fixture
def job(pools, tmp_path):
    return with_folder(pools[TWO_RANKS], tmp_path)


def resumed(state):
    as_a_new_program()
    hvd.elastic.run(lambda _: None)(state)
    return state


def commit_after(change, state):
    as_a_new_program()
    hvd.elastic.run(lambda state: (change(state), state.commit()))(state)


def make_training(is_sharded=False):
    model = network(WIDTH)
    wrap = ShardedOptimizer if is_sharded else hvd.DistributedOptimizer
    optimizer = wrap(torch.optim.Adam(model.parameters(), lr=0.01), model.named_parameters())
    if is_sharded:
        mixed_precision(model, optimizer, torch.bfloat16)
    return hvd.elastic.TorchState(model, optimizer)


def train(state, steps):
    for step in steps:
        state.optimizer.zero_grad()
        loss_of(state.model, step, WIDTH)(hvd.rank()).backward()
        state.optimizer.step()
    return b"".join(map(bits, state.model.parameters()))


def resume_in_the_middle(is_sharded):
    """Under local steps, an exchange is under way after step 10."""
    expected = train(make_training(is_sharded), range(20))
    commit_after(lambda state: train(state, range(10)), make_training(is_sharded))
    assert train(resumed(make_training(is_sharded)), range(10, 20)) == expected


@pytest.mark.parametrize(
    ("name", "is_sharded"),
    [*((name, False) for name in SETTINGS), ("4 bits", True), ("local steps", True)],
)
def test_the_same_job_goes_on_with_the_same_bits(pools, tmp_path, name, is_sharded):
    shape, variables = on_hosts(0, 1, 1)
    job = with_folder(pools[shape], tmp_path, **variables, **SETTINGS[name])
    job.run(resume_in_the_middle, is_sharded)


def test_on_GPUs(pools, tmp_path):
    variables = SETTINGS["PowerSGD"] | gpu.variables(hosts=[0, 1])
    with_folder(pools[TWO_RANKS], tmp_path, **variables).run(resume_in_the_middle, False)


def test_steps_after_the_last_commit_are_not_saved(pools, tmp_path):
    def run():
        @hvd.elastic.run
        def overshoot(state):
            for steps in (range(3), range(3, 10)):
                train(state, steps)
                state.commit()
            return train(state, range(10, 13))

        as_a_new_program()
        expected = overshoot(make_training())
        assert train(resumed(make_training()), range(10, 13)) == expected

    with_folder(pools[TWO_RANKS], tmp_path, seconds=1000, **SETTINGS["PowerSGD"]).run(run)


@pytest.mark.parametrize(("before", "after"), [(THREE_RANKS, TWO_RANKS), (TWO_RANKS, THREE_RANKS)])
def test_at_another_size_all_that_was_waiting_arrives(pools, tmp_path, before, after):
    shapes = [(40,), (3, 5)]
    keeping = {"PERSEUS_DOWNSAMPLE_N_ELEMENTS": "3", "PERSEUS_ACCUMULATE_N_STEPS": "2"}

    def save():
        feed = Feed(shapes)
        commit_after(
            lambda _: feed.train(range(5)), hvd.elastic.TorchState(feed.model, feed.optimizer)
        )
        means = [[x.mean(0) for x in gradients_at(step, shapes)] for step in range(5)]
        return [sum(each) / 2 for each in zip(*means)]

    def drain(total):
        feed, sizes = Feed(shapes), []
        state = hvd.elastic.TorchState(feed.model, feed.optimizer)
        state.register_reset_callbacks([lambda: sizes.append(hvd.size())])
        resumed(state)
        for _ in range(5):
            feed.step([np.zeros((hvd.size(), *shape)) for shape in shapes])
        assert_all_close(feed.applied, total)
        assert sizes == [hvd.size()]

    total = with_folder(pools[before], tmp_path, **keeping).run(save)[0]
    with_folder(pools[after], tmp_path, **keeping).run(drain, total)


@pytest.mark.parametrize("hosts", [(0, 1), (0, 0), (0, 0, 1)], ids=str)
def test_local_steps_go_on_from_the_mean_on_other_hosts(pools, tmp_path, hosts):
    def save():
        commit_after(lambda state: train(state, range(10)), state := make_training())
        return state.model[0].weight.detach()

    def go_on():
        state = resumed(make_training())
        weight = state.model[0].weight.detach().clone()
        train(state, range(10, 20))
        return weight

    shape, variables = on_hosts(0, 1, 1)
    weights = with_folder(pools[shape], tmp_path, **variables, **LOCAL).run(save)
    assert not torch.allclose(weights[0], weights[1])
    shape, variables = on_hosts(*hosts)
    job = with_folder(pools[shape], tmp_path, **variables, **LOCAL, PERSEUS_REPLICA_CHECK="raise")
    torch.testing.assert_close(job.run(go_on), [sum(weights) / 3] * len(hosts))


@pytest.mark.oldest
def test_values_of_every_kind(job):
    def make(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Conv2d(3, 3, 2), nn.BatchNorm2d(3), nn.Conv2d(3, 3, 2))
        model[2].weight = model[0].weight
        tensors = {
            "bf16": torch.randn(5).bfloat16(),
            "transposed": torch.randn(2, 3).t(),
            "scalar": torch.randn(()),
            "empty": torch.empty(0, 3),
            "conjugate": [torch.randn(3, dtype=torch.complex64).conj()],
            "sparse": torch.randn(2, 2).to_sparse(),
            "parameter": nn.Parameter(torch.randn(2)),
            "array": torch.randn(2, 3).numpy().T,
        }
        return hvd.elastic.TorchState(
            model.to(memory_format=torch.channels_last),
            sampler=hvd.elastic.ElasticSampler(range(9)),
            tensors=tensors,
            words=np.array([f"seed {seed}"]),
            function=lambda: seed,
        )

    def run():
        commit_after(lambda state: state.sampler.record_batch(0, 3), make(1))
        found, expected = resumed(make(2)), make(1)
        torch.testing.assert_close(found.model.state_dict(), expected.model.state_dict())
        torch.testing.assert_close(found.tensors, expected.tensors, rtol=0, atol=0)
        assert found.tensors["transposed"].stride() == (1, 3)
        assert found.model[2].weight is found.model[0].weight
        assert (found.words[0], found.function()) == ("seed 1", 1)
        found.sampler.set_epoch(0)
        assert len(found.sampler) == 2

    job.run(run)


@pytest.mark.recent_torch
def test_a_grad_scaler(job):
    def run():
        def make(scale):
            return hvd.elastic.TorchState(scaler=torch.amp.GradScaler("cpu", init_scale=scale))

        commit_after(lambda _: None, make(8.0))
        return resumed(make(2.0)).scaler.get_scale()

    assert job.run(run) == [8, 8]


def test_each_state_of_a_program_has_checkpoints_of_its_own(job):
    def program():
        @hvd.elastic.run
        def add(state, amount):
            before = state.count
            state.count += amount
            state.commit()
            return before

        as_a_new_program()
        first, second = hvd.elastic.ObjectState(count=0), hvd.elastic.ObjectState(count=0, more=0)
        found = [add(first, 1), add(second, 10), add(first, 100)]
        with pytest.warns(RuntimeWarning) if hvd.rank() == 0 else contextlib.nullcontext():
            copy.deepcopy(first).commit()
        return found

    assert job.run(program) == [[0, 0, 1]] * 2
    assert job.run(program) == [[101, 10, 102]] * 2


def test_a_state_is_written_by_all_ranks_after_a_reset_in_an_inner_function(pools, tmp_path):
    def run():
        @hvd.elastic.run
        def inner(state):
            if state.is_first:
                state.is_first = False
                state.on_hosts_updated(0, 2)
            state.commit()

        def change(state):
            state.commit()
            inner(hvd.elastic.ObjectState(is_first=True))
            state.count = 1

        with environment(variables):  # which a reset reads again
            commit_after(change, hvd.elastic.ObjectState(count=0))
        assert resumed(hvd.elastic.ObjectState(count=0)).count == 1

    variables = {"PERSEUS_CHECKPOINT_DIR": str(tmp_path), **SETTINGS["downsampling"]}
    job = pools[TWO_RANKS].configure(**variables)
    assert "only one rank's residuals" not in job.printed_by(job.run, run)


def test_a_tensor_may_grow_but_must_start_alike(job):
    def run():
        @hvd.elastic.run
        def grow(state):
            state.losses = torch.cat([state.losses, torch.ones(1)])
            state.commit()

        as_a_new_program()
        grow(state := hvd.elastic.ObjectState(losses=torch.ones(0)))
        grow(state)
        assert len(resumed(hvd.elastic.ObjectState(losses=torch.ones(0))).losses) == 2
        with pytest.raises(CheckpointError, match="from another model: 'losses'"):
            resumed(hvd.elastic.ObjectState(losses=torch.ones(5)))

    job.run(run)


def test_a_model_is_told_by_what_it_is_at_run_and_at_the_commit(pools, tmp_path):
    job = with_folder(pools[TWO_RANKS], tmp_path, seconds=1000)

    def add_group(state):
        state.optimizer.add_param_group({"params": [state.model.bias]})

    def make():
        model = nn.Linear(2, 2)
        state = hvd.elastic.TorchState(model, torch.optim.SGD([model.weight], lr=1), step=0)
        model.double()
        return state

    @hvd.elastic.run
    def add_after_the_last_commit(state):
        for state.step in (1, 2):
            state.commit()
        add_group(state)

    def first():
        as_a_new_program()
        add_after_the_last_commit(make())
        assert resumed(make()).step == 2

    def second():
        commit_after(add_group, make())
        with pytest.raises(CheckpointError, match="from another model"):
            resumed(make())
        add_group(state := make())
        assert resumed(state).step == 2

    assert "warning" not in job.printed_by(job.run, first)
    printed = job.printed_by(job.run, second)
    assert printed.count("'optimizer.param_groups[1]' has changed in training") == 1


def test_classes_of_ones_own(job):
    def run():
        class Bare(hvd.elastic.State):
            save = sync = restore = lambda self: None

        class Counter(Bare):
            count = 0

            def state_dict(self):
                return {"count": self.count}

            def load_state_dict(self, saved):
                self.count = saved["count"]

        class Handler(handlers.StateHandler):
            save = sync = restore = lambda self: None

        class Saving(hvd.elastic.TorchState):
            def save(self):
                super().save()

        with pytest.raises(TypeError, match=r"Bare cannot be saved .*: define state_dict"):
            resumed(Bare())
        commit_after(lambda state: setattr(state, "count", 5), Counter())
        assert resumed(Counter()).count == 5
        before = handlers.get_handler_registry()
        handlers.set_handler_registry([((str, nn.Module), Handler)])
        try:
            with pytest.raises(TypeError, match="Handler cannot be saved"):
                resumed(hvd.elastic.TorchState(word="no state_dict"))
            for seed in (1, 2):  # as the program's second state
                torch.manual_seed(seed)
                resumed(Counter())
                hvd.elastic.run(Saving.commit)(state := Saving(nn.Linear(1, 1)))
                torch.manual_seed(1)
                assert state.model.weight == nn.Linear(1, 1).weight
        finally:
            handlers.set_handler_registry(before)

    assert "warning: Saving overrides save()" in job.printed_by(job.run, run)


def test_off_the_main_thread_it_saves_and_says_that_sigterm_will_not(job):
    def run():
        state = hvd.elastic.ObjectState(step=3)
        thread = threading.Thread(target=commit_after, args=(lambda _: None, state))
        thread.start()
        thread.join()
        assert resumed(hvd.elastic.ObjectState(step=0)).step == 3

    assert "SIGTERM will not save a checkpoint" in job.printed_by(job.run, run)


def test_a_forked_child_and_the_rest_of_the_program_have_their_own_sigterm(job):
    def fork(_):
        if (child := os.fork()) == 0:
            os.kill(os.getpid(), signal.SIGTERM)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM

    def run():
        commit_after(fork, hvd.elastic.ObjectState())
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL

    job.run(run)
