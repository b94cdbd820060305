import collections
import json
import os
import signal
import sys

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as Ddp

import perseus
import perseus.torch.horovod as hvd
from support import launchers, warm
from support.front_ends import FRONT_ENDS, GRADIENT_BYTES, run_with
from support.groups import process_group
from support.jobs import CONFORMANCE, TCP_HOSTS, THREE_RANKS, TWO_RANKS
from support.processes import Processes, wait_until
from support.training import network

PARAMETERS = {"0.weight", "0.bias", "2.weight", "2.bias"}


def events_by_rank(path):
    events = json.loads(path.read_text())
    ranks = {x["pid"]: x["args"]["rank"] for x in events if x["name"] == "process_name"}
    found = {rank: [] for rank in ranks.values()}
    for each in events:
        found[ranks[each["pid"]]].append(each)
    return found


def named(events, name, phase="X"):
    return [each for each in events if (each["name"], each["ph"]) == (name, phase)]


def tensors_of(events):
    return [name for each in named(events, "ALLREDUCE") for name in each["args"]["tensors"]]


def reduce(name):
    hvd.allreduce(torch.ones(1), name=name)


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_each_rank_has_its_steps_and_buckets(pools, tmp_path, front_end):
    def work(step):
        perseus.start_timeline(tmp_path / f"{hvd.rank()}.json")
        step(), step(), step()
        perseus.stop_timeline()
        step()
        return events_by_rank(tmp_path / "0.json")  # which is complete on every rank

    job = pools[THREE_RANKS].configure()
    found, *copies = run_with(job, front_end, work)
    assert copies == [found] * 2 and os.listdir(tmp_path) == ["0.json"]
    for rank in range(3):
        assert len(named(found[rank], "step", "B")) == len(named(found[rank], "backward", "B")) == 3
        if front_end == "FSDP":
            sums = [each["args"] for each in named(found[rank], "REDUCESCATTER")]
            assert len(sums) == 3 and sums[0]["bytes"] >= GRADIENT_BYTES
            continue
        sums = [x["args"] for x in named(found[rank], "ALLREDUCE") if x["args"]["role"] != "vote"]
        assert sum(each["bytes"] for each in sums) == 3 * GRADIENT_BYTES
        listed = collections.Counter(name for each in sums for name in each.get("parameters", ()))
        assert listed == ({} if rank else dict.fromkeys(PARAMETERS, 3))


@pytest.mark.parametrize("kind", ["MPI, two levels", "GPU, NCCL, 3 ranks, 12 lanes"])
def test_one_timeline_follows_another(pools, tmp_path, kind):
    long_name = "x" * 200_000  # longer than a message on the control channel

    def work():
        for name in ("a", "b", long_name):
            perseus.start_timeline(tmp_path / name[0])
            with pytest.raises(FileNotFoundError):
                perseus.start_timeline(tmp_path / "no/such/file")
            reduce(name)
        perseus.stop_timeline()
        perseus.stop_timeline()

    shape, variables = CONFORMANCE[kind]
    job = pools[shape].configure(**variables)
    job.run(work)
    for name in ("a", "b", long_name):
        found = map(tensors_of, events_by_rank(tmp_path / name[0]).values())
        assert list(found) == [[f"allreduce.{name}"]] * job.size


def test_ddp_in_subgroups_gives_a_file_for_each(pools, tmp_path):
    def work():
        rank = hvd.rank()
        with process_group("gloo", tmp_path / "store"):
            groups = [dist.new_group([0, 1]), dist.new_group([2, 3])]
            model = Ddp(network(), process_group=groups[rank // 2])
            hvd.shutdown()
            perseus.start_timeline(tmp_path / "t.json")
            model(torch.ones(6)).sum().backward()
            perseus.stop_timeline()
            hvd.init()

    job = pools[TCP_HOSTS].configure()
    job.forget_job()
    job.run(work)
    for name, ranks in {"t.json": [0, 1], "t.rank2.json": [2, 3]}.items():
        found = events_by_rank(tmp_path / name)
        assert list(found) == ranks and all(map(tensors_of, found.values()))


def test_a_second_job_of_the_process_takes_the_file_over(pools, tmp_path):
    def work(step):
        reduce("of the first job")

    variables = {"PERSEUS_TIMELINE": str(tmp_path / "t.json")}
    job = pools[TWO_RANKS].configure(**variables)
    job.forget_job()
    job.run(lambda: [reduce(f"early {index}") for index in range(300)])
    run_with(job, "DDP", work, **variables)
    job.run(lambda: hvd.shutdown())
    for events in events_by_rank(tmp_path / "t.json").values():
        assert {name[:21] for name in tensors_of(events)} == {"allreduce.DDP model 1"}


PROGRAM = """
import torch, perseus.torch.horovod as hvd
hvd.init()
for step in range(30):
    hvd.allreduce(torch.ones(100), name=str(step))
"""


def test_the_hosts_clocks_are_aligned_and_a_jobs_last_events_are_kept(get_network, tmp_path):
    """Each host's clock is hours off, and only rank 0 has the variable."""
    path, hosts = tmp_path / "timeline.json", (0, 1, 2)
    commands = launchers.by_hand_on_hosts(get_network(), hosts, [sys.executable, "-c", PROGRAM])
    commands[0] = ["env", f"PERSEUS_TIMELINE={path}", *commands[0]]
    offsets = ("--monotonic=7200", "--monotonic=0", "--monotonic=90000")
    Processes([["unshare", "--time", by, *each] for by, each in zip(offsets, commands)]).succeed()
    found = events_by_rank(path).values()
    assert list(map(tensors_of, found)) == [[f"allreduce.{step}" for step in range(30)]] * 3
    for step in range(30):
        submitted = [named(each, "NEGOTIATE_ALLREDUCE", "b")[step]["ts"] for each in found]
        ended = [x["ts"] + x["dur"] for x in (named(each, "ALLREDUCE")[step] for each in found)]
        assert 0 < min(submitted) <= max(submitted) < min(ended) + 2000


def test_the_bytes_on_the_network_and_the_format_are_there(pools, tmp_path):
    def work(step):
        perseus.start_timeline(tmp_path / "timeline.json")
        before = perseus.stats().bytes_sent
        step()
        sent = perseus.stats().bytes_sent - before
        perseus.stop_timeline()
        return sent

    sent = run_with(pools[TCP_HOSTS].configure(PERSEUS_WIRE_BITS="8"), "Horovod", work)
    for rank, events in events_by_rank(tmp_path / "timeline.json").items():
        spans = [each["args"] for each in named(events, "ALLREDUCE")]
        assert 0.95 * sent[rank] <= sum(each["bytes_sent"] for each in spans) <= sent[rank]
        assert {x.get("wire") for x in spans if x["role"] == "gradients"} == {"blocks of 8 bits"}


def test_a_full_disk_ends_the_timeline_on_all_ranks_and_not_the_job(pools):
    def work():
        perseus.start_timeline("/dev/full")
        timeline = perseus.runtime.current.job().timeline.core
        while hvd.allreduce(torch.tensor(int(timeline.is_on())), op=hvd.Max):
            pass
        perseus.stop_timeline()

    job = pools[THREE_RANKS].configure()
    assert job.printed_by(job.run, work).count("the timeline ends here: No space left") == 1


def test_a_lost_rank_leaves_a_whole_file_with_its_earlier_events(pools, tmp_path):
    def work():
        reduce("early")
        return os.getpid()

    path = tmp_path / "timeline.json"
    job = pools[TWO_RANKS].configure(PERSEUS_TIMELINE=str(path))
    victim = job.run(work)[1]
    assert wait_until(lambda: path.read_text().count("allreduce.early") == 6, 30)
    os.kill(victim, signal.SIGKILL)
    job.hang_up().finish()
    assert list(map(tensors_of, events_by_rank(path).values())) == [["allreduce.early"]] * 2


def test_with_no_job_the_error_says_what_to_do():
    script = "import perseus; perseus.start_timeline('x')"
    output = Processes([[warm.python(), "-c", script]]).finish().output
    assert "ValueError: a timeline needs a job: call this after hvd.init()" in output
