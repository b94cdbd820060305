"""Reports say where each rank made its call, and where a rank is that has not come."""

import re

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as Ddp

import perseus.torch.horovod as hvd
from perseus.errors import HorovodInternalError, MismatchError
from support import stuck
from support.groups import run_in_group
from support.jobs import TCP_HOSTS, THREE_RANKS, TWO_RANKS
from support.processes import wait_until
from support.stuck import here
from support.training import loss_of, network

NOT_COME = "Where the ranks are that have not come, innermost call last:\n"


def error_and_site(call, kind=MismatchError):
    """`call(sites)` notes its own line before it raises."""
    sites = []
    with pytest.raises(kind) as caught:
        call(sites.append)
    return str(caught.value), sites[0]


def shapes_differ(note):
    if hvd.rank() == 0:
        note(here()), hvd.allreduce(torch.ones(2), name="x")
    else:
        note(here()), hvd.allreduce(torch.ones(3), name="x")


def submitted_earlier(note):
    if hvd.rank() == 0:
        _, handle = note(here()), hvd.allgather_async(torch.ones(2, 2))
    else:
        _, handle = note(here()), hvd.allgather_async(torch.ones(2, 3))
    hvd.synchronize(handle)


def in_a_group(note):
    if hvd.rank() == 0:
        note(here()), hvd.grouped_allreduce([torch.ones(1), torch.ones(2)])
    else:
        note(here()), hvd.grouped_allreduce([torch.ones(1), torch.ones(3)])


def kinds_differ(note):
    if hvd.rank() == 0:
        note(here()), hvd.allreduce(torch.ones(2), name="x")
    else:
        note(here()), hvd.broadcast(torch.ones(2), 0, name="x")


def one_is_refused(note):
    if hvd.rank() == 0:
        note(here()), hvd.broadcast(torch.ones(2), 0)
    else:
        note(here()), hvd.broadcast(torch.ones(2), 99)


@pytest.mark.parametrize("call", [shapes_differ, submitted_earlier, in_a_group, one_is_refused])
def test_a_mismatch_gives_each_ranks_line(pools, call):
    found = pools[THREE_RANKS].configure().run(error_and_site, call, (MismatchError, ValueError))
    (text, first), (_, others), _ = found
    assert text.endswith(f"\nCalled at:\n  rank 0: {first}\n  ranks 1-2: {others}")


def test_one_name_for_two_operations_gives_both_lines(pools):
    found = pools[TWO_RANKS].configure().run(error_and_site, kinds_differ)
    assert all(site in text for text, _ in found for _, site in found)


@pytest.mark.recent_torch
def test_the_backend_gives_the_line_that_called_torch(pools):
    def call(note):
        note(here()), dist.all_reduce(torch.ones(2 + dist.get_rank()))

    found = run_in_group(pools[TWO_RANKS].configure(), "perseus", lambda: error_and_site(call))
    assert all(text.endswith(f"Called at:\n  ranks 0-1: {site}") for text, site in found)


def test_ranks_that_wait_for_different_things_are_shown_where_they_do(pools):
    def validate(note):
        note(here()), hvd.allreduce(torch.ones(1), name="accuracy")

    def train(note):
        note(here()), hvd.allreduce(torch.ones(1), name="loss")

    def work():
        return error_and_site(validate if hvd.rank() == 1 else train)

    found = pools[TWO_RANKS].configure(GLOO_TIMEOUT_SECONDS="2").run(work)
    (_, of_loss), (_, of_accuracy) = found
    for text, _ in found:
        assert f"rank 0: {of_loss}, for 'loss'\n  rank 1: {of_accuracy}, for 'accuracy'" in text
        assert re.search(f"(?s){NOT_COME}  rank 0: .* in train\n.*rank 1: .* in validate\n", text)


@pytest.mark.parametrize("how", ["busy_in_python", "asleep", "deadlocked", "holding_the_gil"])
def test_a_warning_has_the_stack_of_a_late_rank_on_another_host(pools, tmp_path, how):
    def work():
        if hvd.rank() == 3:
            getattr(stuck, how)(tmp_path / "go")
        return here(), hvd.allreduce(torch.ones(1), name="loss", op=hvd.Sum).item()

    job = pools[TCP_HOSTS].configure(HOROVOD_STALL_CHECK_TIME_SECONDS="0.3")
    before = len(job.printed())
    ranks = job.start(range(4), work)
    wait_until(lambda: f" in {how}\n" in job.processes.output[before:], 60)
    (tmp_path / "go").touch()
    (site, total), *_ = job.collect(ranks)
    assert total == 4
    expected = (
        f"s for rank 3 on host gamma\nCalled at:\n  ranks 0-2: {site}, for 'loss'\n"
        f"{NOT_COME}  rank 3: the main thread\n"
    )
    stack = job.printed()[before:].rpartition(expected)[2]
    assert re.search(rf'line \d+ in work\n +File "{stuck.__file__}", line \d+ in {how}\n', stack)


def test_the_error_of_a_limit_has_the_stack_too(pools, tmp_path):
    def work():
        if hvd.rank() == 1:
            return stuck.asleep(tmp_path / "go")
        with pytest.raises(HorovodInternalError) as caught:
            hvd.barrier()
        (tmp_path / "go").touch()
        return caught.value.failure.text

    job = pools[TWO_RANKS].configure(HOROVOD_STALL_SHUTDOWN_TIME_SECONDS="0.3")
    job.forget_job()
    assert re.search(f"(?s){NOT_COME}  rank 1: the main thread.* in asleep", job.run(work)[0])


def test_the_timeout_of_a_ddp_model_gives_the_backward_call_and_the_late_rank(pools, tmp_path):
    def work():
        model = Ddp(network())
        if dist.get_rank() == 1:
            return stuck.asleep(tmp_path / "go")
        loss = loss_of(model, 0)(0)
        found = error_and_site(lambda note: (note(here()), loss.backward()), RuntimeError)
        (tmp_path / "go").touch()
        return found

    text, site = run_in_group(pools[TWO_RANKS].configure(), "gloo", work, seconds=4)[0]
    assert f"Called at:\n  rank 0: {site}, for 'DDP model 1" in text
    assert re.search(f"(?s){NOT_COME}  rank 1: the main thread.* in asleep", text)
