"""Elastic jobs that go on. `succeed` holds each against one process on the same batches."""

import os
import signal

import pytest

import perseus
from support import launchers, warm
from support.elastic import ElasticJob, loopbacks
from support.processes import is_running, wait_until

THREE_HOSTS = ("-np", 3, "--min-np", 1, "-H", ",".join(loopbacks(1, 1, 1)))
IMPATIENT = {"GLOO_TIMEOUT_SECONDS": "8"}


def pids(job):
    return {each["worker"]: each["pid"] for each in job.events("start")}


@pytest.mark.parametrize(
    "faults",
    [
        [(0, "backward", 8, "SIGKILL"), (2, "commit", 15, "SIGKILL")],
        [(0, "commit", 6, "SIGKILL"), (1, "step", 16, "raise")],
        [(1, "step", 4, "exit"), (0, "sync", 1, "SIGKILL")],
        [(2, "step", 7, "SIGTERM"), (0, "linking", 1, "SIGKILL")],
        [(0, "step", 7, "SIGKILL"), (2, "network", 1, "SIGKILL")],
        [(0, "step", 5, "SIGSTOP"), (2, "network", 1, "SIGSTOP")],
        [(1, "import", None, "raise"), (2, "sync", 0, "SIGKILL")],
    ],
    ids=lambda faults: ", then ".join(f"{how} in {where}" for _, where, _, how in faults),
)
def test_two_of_three_workers_are_lost(tmp_path, faults):
    freezes = faults[0][3] == "SIGSTOP"
    job = ElasticJob(tmp_path, *faults).start(*THREE_HOSTS, **(IMPATIENT if freezes else {}))
    output = job.succeed(1)
    assert len(job.events("fault")) == 2
    assert output.count("; the host is left out") == 2
    [survivor] = job.events("end")
    assert (
        len({each["pid"] for each in job.events("start") if each["worker"] == survivor["worker"]})
        == 1
    )
    assert not any(map(is_running, pids(job).values()))


def test_a_failed_host_takes_its_other_workers_with_it(tmp_path):
    job = ElasticJob(tmp_path, (1, "backward", 7, "SIGKILL"))
    job.start("-np", 4, "--min-np", 2, "-H", ",".join(loopbacks(2, 2)))
    assert "rank 1 on host" in job.succeed(2)
    assert job.sizes() == [4, 2]
    assert sorted((each["worker"], each["size"]) for each in job.events("reset")) == [
        (2, 2),
        (3, 2),
    ]


def test_hosts_and_slots_come_and_go(tmp_path):
    job = ElasticJob(tmp_path, goes_on=True)
    job.start("-np", 1, "--max-np", 3, "--slots-per-host", 2, *job.discover(loopbacks(1)))
    job.await_size(1)
    for hosts, size in (
        (["127.0.0.1:1", "127.0.0.2", "127.0.0.2", "127.0.0.3"], 3),
        (loopbacks(0, 1), 1),
        (loopbacks(0, 0, 0, 2), 2),  # none of the workers stays
    ):
        job.discover(hosts)
        job.await_size(size)
    assert "left out" not in job.succeed(2)
    assert {each["worker"] for each in job.events("end")}.isdisjoint({0, 1, 2})
    assert {each["local"] for each in job.events("start") if each["worker"] == 2} == {1}


AWAITS_A_HOST = """
import os, pathlib, sys, time, perseus.torch.horovod as hvd
is_newcomer, asked = os.environ["PERSEUS_WORKER"] != "0", pathlib.Path(sys.argv[1])
time.sleep(2 * is_newcomer)
hvd.init()

@hvd.elastic.run
def train(state):
    assert state._host_messages.empty()
    if hvd.size() == 1:
        asked.touch()
        while (start := time.monotonic()) and state._host_messages.empty():
            time.sleep(0.05)
        assert time.monotonic() - start > 0.5, "it has not waited for the newcomer"
        state.commit()
        sys.exit("the commit has not interrupted")
    hvd.barrier()

train(hvd.elastic.ObjectState())
"""


def test_a_program_that_polls_horovods_private_queue(tmp_path):
    """It gives up after a few seconds of an empty one, which a newcomer may take to start."""
    job, asked = ElasticJob(tmp_path), tmp_path / "asked"
    script = job.discover(f"echo 127.0.0.1; [ ! -e {asked} ] || echo 127.0.0.2")
    command = warm.python(), "-c", AWAITS_A_HOST, asked
    output = launchers.run_perseusrun("-np", 1, *script, *command).succeed()
    assert "reset 1: 2 ranks" in output and "left out" not in output


def test_a_lone_worker_hands_its_state_over(tmp_path):
    job = ElasticJob(tmp_path, goes_on=True)
    job.start("-np", 1, "--max-np", 1, *job.discover(loopbacks(1)))
    job.await_size(1)
    job.discover(loopbacks(0, 1))
    job.until(lambda: job.sizes() == [1, 2, 1])
    job.succeed(1)
    assert [each["worker"] for each in job.events("end")] == [1]


def test_a_host_comes_back_after_its_cooldown_and_the_job_waits_for_it(tmp_path):
    job = ElasticJob(tmp_path, (0, "step", 5, "SIGKILL"))
    job.start(
        "-np", 2, "--min-np", 2, "-H", ",".join(loopbacks(1, 1)), "--blacklist-cooldown-range", 1, 9
    )
    output = job.succeed(2)
    assert "the host is left out for 1 s" in output
    assert "waiting for more workers" in output
    assert job.sizes() == [2, 2]


def test_a_bad_discovery_script_changes_nothing(tmp_path):
    job = ElasticJob(tmp_path, goes_on=True)
    job.start("-np", 2, *job.discover(loopbacks(1, 1)))
    job.await_size(2)
    for script, warning in (
        ("echo quota >&2; exit 3", "exited with code 3: quota; the last good list stands"),
        ("echo '<html>502 Bad Gateway</html>'", "printed no list of hosts"),
        ("echo Error: 503", "printed no list of hosts ('Error' would have 503 slots)"),
        ("yes", "prints without end"),
        (f"echo $$ >{tmp_path}/pid; exec sleep 100", "is slow to answer, or hangs"),
    ):
        job.discover(script)
        job.await_words(f"perseusrun: warning: the discovery script {warning}")
    job.succeed(2)
    assert job.sizes() == [2]
    assert wait_until(lambda: not is_running(int((tmp_path / "pid").read_text())), 10)


@pytest.mark.parametrize(
    "variables",
    [
        {
            "PERSEUS_ALLREDUCE_DTYPE": "0",
            "PERSEUS_DOWNSAMPLE_N_ELEMENTS": "2",
            "PERSEUS_ACCUMULATE_N_STEPS": "2",
        },
        {
            "AIAK_POWERSGD_COMPRESSION": "1",
            "AIAK_START_COMPRESS_ITER": "2",
            "PERSEUS_OFFLINE_NEG": "1",
        },
    ],
    ids=["FP16, downsampled and held", "PowerSGD, replayed"],
)
def test_compression_survives_a_loss_and_a_newcomer(tmp_path, variables):
    job = ElasticJob(tmp_path, (0, "backward", 10, "SIGKILL"), goes_on=True)
    job.start("-np", 3, "--min-np", 2, *job.discover(loopbacks(1, 1, 1)), **variables)
    job.await_size(2)
    job.discover(loopbacks(1, 1, 1, 1))
    job.await_size(3)
    assert "trying again" not in job.succeed(3, as_one_process=False)


def test_a_sharded_optimizer_loses_no_share(tmp_path):
    job = ElasticJob(tmp_path, (0, "commit", 9, "SIGKILL"), goes_on=True)
    job.start("-np", 3, "--min-np", 2, *job.discover(loopbacks(1, 1, 1)), SHARDED="1")
    job.await_size(2)
    job.discover(loopbacks(1, 1, 2))
    job.await_size(3)
    job.succeed(3)


def test_on_hosts_over_ssh(cluster, tmp_path):
    """The launcher is on alpha. Rank 0 is killed, a host is cut off, and one comes."""
    job = ElasticJob(tmp_path, goes_on=True)
    alpha, beta, gamma, _ = cluster.hosts

    def launch(*arguments, **variables):
        return cluster.perseusrun(*arguments, **variables)

    job.start(
        "-np",
        3,
        "--min-np",
        1,
        *job.discover(["beta", "gamma", alpha.address]),
        launch=launch,
        **IMPATIENT,
    )
    job.await_size(3)
    os.kill(pids(job)[0], signal.SIGKILL)
    job.await_size(2)
    with gamma.cut_off():
        job.await_size(1)
        job.discover(["10.77.0.99"])
        job.await_words("warning: no listed host can be reached; the last good list stands")
        job.discover([beta.name, alpha.address, "delta:2"])
        job.await_size(3)
    output = job.succeed(3)
    assert "rank 0 on host beta was killed by signal 9" in output
    assert "on host gamma is frozen or cut off" in output
    assert wait_until(lambda: not any(map(is_running, pids(job).values())), 60)


def test_from_python():
    def train():
        import perseus.torch.horovod as hvd

        @hvd.elastic.run
        def count(state):
            while state.steps < 5:
                if (state.steps, hvd.size(), hvd.rank()) == (2, 3, 0):
                    os.kill(os.getpid(), signal.SIGKILL)
                state.steps += 1
                state.commit()
            return hvd.rank(), state.steps

        hvd.init()
        return count(hvd.elastic.ObjectState(steps=0))

    hosts = ",".join(loopbacks(1, 1, 1))
    executable = warm.python()
    assert perseus.run(train, num_proc=3, min_num_proc=2, hosts=hosts, executable=executable) == [
        (0, 5),
        (1, 5),
    ]


def test_local_steps_go_on_through_a_loss_and_a_newcomer(tmp_path):
    job = ElasticJob(tmp_path, (0, "step", 11, "SIGKILL"), goes_on=True)
    variables = {"PERSEUS_LOCAL_STEPS": "4", "PERSEUS_ALLREDUCE_FUSION": "2"}
    variables |= {
        "PERSEUS_WIRE_BITS": "8",
        "PERSEUS_ALLREDUCE_DTYPE": "",
        "PERSEUS_REPLICA_CHECK": "raise",
    }
    job.start(
        "-np", 3, "--min-np", 1, "--max-np", 4, *job.discover(loopbacks(1, 1, 1)), **variables
    )
    job.await_size(2)
    job.discover(loopbacks(0, 1, 1, 2))
    job.await_size(4)
    job.succeed(4, as_one_process=False)
    assert (job.sizes()[:2], job.sizes()[-1]) == ([3, 2], 4)
