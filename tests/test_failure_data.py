"""A failure's kind and culprit are data, from the core to the launcher, whatever its words are."""

import pickle
import sys

import pytest
import torch

import perseus.torch.horovod as hvd
from perseus.errors import HorovodInternalError, LaunchError, ShutdownError, StartError
from perseus.failure import Failure, FailureKind
from perseus.launch.outcome import End, Outcome
from perseus.rendezvous.kv_store import KeyValueStore
from perseus.runtime import current
from support import launchers, warm
from support.jobs import TCP_HOSTS, THREE_RANKS
from support.processes import Processes

MISLEADING = "rank 0 on host alpha is frozen or cut off"


def failure_of(work, kind=HorovodInternalError):
    with pytest.raises(kind) as error:
        work()
    copy = pickle.loads(pickle.dumps(error.value))
    assert (type(copy), copy.args) == (type(error.value), (copy.failure.text,))
    assert copy.failure == current.job().engine.ending()
    return copy.failure


def test_an_error_crosses_hosts_with_its_kind_and_culprit(pools):
    def fail():
        if hvd.rank() == 3:
            current.job().engine.fail(MISLEADING)
        failure = failure_of(lambda: hvd.allreduce(torch.ones(1)))
        assert current.job().engine.fault() == failure
        return failure, current.job().host_labels[3]

    job = pools[TCP_HOSTS].configure()
    job.forget_job()
    for failure, host in job.run(fail):
        text = f"rank 3 on host {host} failed: {MISLEADING}"
        assert failure == Failure(FailureKind.FAILED, 3, host, text)


def test_a_shutdown_is_an_ending_and_no_fault(pools):
    def leave():
        if hvd.rank() == 1:
            return hvd.shutdown()
        failure = failure_of(hvd.barrier, ShutdownError)
        assert (failure.kind, failure.rank) == (FailureKind.LEFT, 1)
        assert current.job().engine.fault() is None
        return hvd.shutdown()

    job = pools[THREE_RANKS].configure()
    job.forget_job()
    job.run(leave)


def test_the_rank_that_is_waited_for_too_long_is_the_culprit(pools):
    job = pools[THREE_RANKS].configure(HOROVOD_STALL_SHUTDOWN_TIME_SECONDS="1")
    job.forget_job()
    for failure in job.collect(job.start([0, 1], failure_of, hvd.barrier), 30):
        assert (failure.kind, failure.rank) == (FailureKind.STALLED, 2)


def test_a_subgroups_job_blames_by_global_numbers():
    """Rank 1 is the first to exit, and in its group rank 2 has the number 1."""
    script = """
import os, time, torch, torch.distributed as dist
from perseus.errors import HorovodInternalError
from perseus.runtime.summary import FrontEnd
from perseus.torch.ddp.group_job import GroupJob
rank = int(os.environ["HOROVOD_RANK"])
if rank > 0:
    store = dist.TCPStore("127.0.0.1", int(os.environ["PORT"]), 2, rank == 2)
    group = GroupJob(store, rank - 1, [1, 2], False, 60, "the test", FrontEnd.DDP)
    group.close_with(store)
    channel = group.job.comms.world.channel
    channel.barrier("first")
    if rank == 2:
        group.job.engine.leave_after_exception()
        group.job.engine.shutdown()
        time.sleep(1.5)
        os._exit(7)
    try:
        channel.barrier("second")
    except HorovodInternalError as error:
        print("blames", error.failure.rank)
        raise
"""
    command = launchers.perseusrun(3, [warm.python(), "-c", script])
    job = Processes(command, PORT=str(launchers.free_port())).finish()
    assert "blames 2" in job.output and "the job failed: rank 2 on host" in job.output
    assert job.codes == [7]


@pytest.mark.parametrize("kind", [HorovodInternalError, StartError])
def test_the_errors_take_horovods_arguments_too(kind):
    failure = Failure(FailureKind.LOST, 1, "a", "gone")
    for error in (kind("gone", failure), kind("gone", failure=failure)):
        assert (str(error), pickle.loads(pickle.dumps(error)).failure) == ("gone", failure)
    for args in [(), ("text",), (sys.maxsize, "text")]:
        assert (kind(*args).args, kind(*args).failure) == (args, None)


def outcome_of(size, notes, ends):
    """`notes` has a kind, a culprit and a text by the rank that complains."""
    store = KeyValueStore()
    for rank, (kind, culprit, text) in notes.items():
        store.append("blame", str(rank), Failure(kind, culprit, "a", text).to_json().encode())
    outcome = Outcome(size, store)
    for rank, end in ends.items():
        outcome.note(rank, end, "a")
    return outcome


def error_of(outcome) -> LaunchError:
    return pickle.loads(pickle.dumps(outcome.error(lambda _: "a", lambda _: [])))


def test_the_code_is_not_that_of_a_rank_which_mpirun_stopped_after_an_abort():
    text, stopped = "rank 1 on host a failed: out of memory", End(-9, was_stopped=True)
    error = error_of(outcome_of(2, {0: (FailureKind.FAILED, 1, text)}, {0: stopped, 1: stopped}))
    assert text in str(error) and error.exit_code == 1
    assert error.failure == Failure(FailureKind.FAILED, 1, "a", text)


@pytest.mark.parametrize(
    ("kind", "text", "is_awaited"),
    [(FailureKind.FAILED, MISLEADING, True), (FailureKind.SILENT, "no word", False)],
)
def test_the_launcher_goes_by_the_kind_and_not_by_the_words(kind, text, is_awaited):
    outcome = outcome_of(3, {0: (kind, 2, text)}, {0: End(1)})
    assert (outcome.find_culprit()[0], outcome.awaits_culprit()) == (2, is_awaited)


def test_blame_is_followed_from_group_to_group_but_not_in_a_circle():
    ends = {0: End(1), 1: End(1), 2: End(-9)}
    chain = {0: (FailureKind.LEFT, 1, ""), 1: (FailureKind.LOST, 2, "")}
    error = error_of(outcome_of(3, chain, ends))
    assert (error.failure.kind, error.failure.rank, error.exit_code) == (FailureKind.LOST, 2, 137)
    circle = {rank: (FailureKind.LOST, (rank + 1) % 3, "") for rank in range(3)}
    assert error_of(outcome_of(3, circle, ends)).failure.rank == 2
