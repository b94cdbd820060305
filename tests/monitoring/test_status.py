import contextlib
import json
import os
import pty
import re
import select
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as Ddp

import perseus
import perseus.torch.horovod as hvd
from perseus.status import client, sockets, table
from support import launchers, stuck
from support.groups import process_group
from support.hosts import Network
from support.pool import Pool
from support.processes import Processes, clean_environment, wait_until
from support.training import OneOfTheRanks, network, sgd, train

HOSTS = (0, 1, 0, 1, 2)
EVERYONE = range(len(HOSTS))
STATUS = [sys.executable, "-m", "perseus", "status"]
NOBODY = 65534


@pytest.fixture(scope="module")
def hosts():
    """Of its own, so that no other job runs on them."""
    with Network("status", 4) as own:
        yield own


@pytest.fixture(scope="module")
def pool(hosts):
    pool = Pool(len(HOSTS), lambda command: launchers.by_hand_on_hosts(hosts, HOSTS, command))
    yield pool
    pool.kill()


@pytest.fixture
def job(pool):
    return pool.configure()


def status(host, *flags):
    command, environment = host.command(*STATUS, *flags), clean_environment()
    return subprocess.run(command, capture_output=True, text=True, timeout=60, env=environment)


def ranks_seen_from(host, *flags):
    (found,) = json.loads(status(host, "--json", *flags).stdout)["jobs"]
    return found["ranks"]


def count_waiting(host):
    return sum(bool(each["waiting_for"]) for each in ranks_seen_from(host, "--timeout", "30"))


@contextlib.contextmanager
def one_rank_stuck(job, host, release, how, late, name="loss"):
    """Yields the line at which the others wait."""

    def site():
        return hvd.allreduce(torch.ones(1), name=name, op=hvd.Sum).item()

    def work():
        if hvd.rank() == late:
            getattr(stuck, how)(release)
        return site()

    ranks = job.start(EVERYONE, work)
    try:
        assert wait_until(lambda: count_waiting(host) == len(HOSTS) - 1, 60)
        yield site.__code__.co_firstlineno + 1
    finally:
        release.touch()
    assert job.collect(ranks) == [len(HOSTS)] * len(HOSTS)


def test_any_host_shows_all_ranks_with_their_steps(job, hosts):
    def work():
        model = network()
        optimizer = hvd.DistributedOptimizer(sgd(model))
        for step in range(12):
            time.sleep(0.1 * (hvd.rank() == 3))
            train(OneOfTheRanks(), model, optimizer, [step])
        return perseus.stats().steps

    steps = job.run(work)
    for host in hosts.hosts[:3]:
        ranks = ranks_seen_from(host)
        assert [(x["rank"], x["host"], x["pid"], x["step"], x["waiting_for"]) for x in ranks] == [
            (rank, hosts.hosts[HOSTS[rank]].name, job.pid(rank), steps[rank], None)
            for rank in EVERYONE
        ]
        assert all(each["step_seconds"] > 0.09 and each["stacks"] is None for each in ranks)
        assert min(ranks, key=lambda each: each["share_waited"])["rank"] == 3


@pytest.mark.parametrize(
    ("how", "late"), [("busy_in_python", 4), ("deadlocked", 3), ("holding_the_gil", 0)]
)
def test_stacks_are_grouped_and_show_a_stuck_rank(job, hosts, tmp_path, how, late):
    with one_rank_stuck(job, hosts.hosts[1], tmp_path / "go", how, late) as line:
        text = status(hosts.hosts[1], "--stacks", "--timeout", "30").stdout
    assert re.match(r"job [0-9a-f]{12}: 5 ranks on 3 hosts; .*\nRANK +HOST +PID +STEP", text)
    assert len(re.findall(rf"'loss' \(allreduce\) at \S+:{line}, for ", text)) == 4
    assert re.search(rf"\n +{late} .* nothing", text)
    own, others = sorted(re.findall(r"\n(.*), the main thread .*\n((?:  .*\n)+)", text))
    assert own[0] == f"rank {late}" and f" in {how}\n" in own[1]
    assert others[0] == {4: "ranks 0-3", 3: "ranks 0-2, 4", 0: "ranks 1-4"}[late]
    assert " in site\n" in others[1]


def test_the_main_thread_is_found_among_many(job):
    def work():
        with ThreadPoolExecutor(120) as threads:
            release = threading.Event()
            for _ in range(120):
                threads.submit(release.wait)
            try:
                return client.ask_all(True, 30)[0].ranks[hvd.rank()].stacks
            finally:
                release.set()

    ((main, *others),) = job.collect(job.start([4], work))
    assert main.is_main and any(x.endswith(" in work") for x in main.frames) and len(others) > 120


def test_a_closed_pipe_and_a_narrow_encoding_are_no_errors(job, hosts, tmp_path):
    with one_rank_stuck(job, hosts.hosts[0], tmp_path / "go", "asleep", 1, "\N{SNOWMAN}"):
        command = shlex.join(hosts.hosts[0].command(*STATUS))
        script = f"{command} | true; PYTHONIOENCODING=ascii {command}"
        output = Processes([["sh", "-c", script]]).succeed()
    assert "'\\u2603' (allreduce)" in output and "Error" not in output


def test_a_name_cannot_command_the_terminal(job, hosts, tmp_path):
    name = 'a "b"\x1b[2J\n\N{SNOWMAN}'
    with one_rank_stuck(job, hosts.hosts[0], tmp_path / "go", "asleep", 1, name):
        text, ranks = status(hosts.hosts[0]).stdout, ranks_seen_from(hosts.hosts[0])
    assert ranks[0]["waiting_for"]["operation"] == f"'{name}' (allreduce)"
    assert "'a \"b\"\\x1b[2J\\n\N{SNOWMAN}'" in text and len(text.splitlines()) == 7


@pytest.mark.parametrize(("frozen", "answering"), [(3, [0, 1, 2, 4]), (1, [3])])
def test_a_frozen_rank_is_shown_as_such(job, hosts, frozen, answering):
    os.kill(job.pid(frozen), signal.SIGSTOP)
    try:
        ranks = ranks_seen_from(hosts.hosts[1], "--timeout", "3")
    finally:
        os.kill(job.pid(frozen), signal.SIGCONT)
    assert [each["rank"] for each in ranks] == list(EVERYONE)
    assert [each["rank"] for each in ranks if each["answered"]] == answering
    assert job.run(lambda: hvd.allreduce(torch.ones(1)).item()) == [1] * len(HOSTS)


def test_the_jobs_of_a_programs_groups_are_shown_as_one(job, hosts, tmp_path):
    def work():
        with process_group("gloo", tmp_path / "store"):
            group = dist.new_group([0, 1])
            models = [Ddp(network()), hvd.rank() < 2 and Ddp(network(), process_group=group)]
            (tmp_path / f"ready {hvd.rank()}").touch()
            stuck.asleep(tmp_path / "go")
        return len(models)

    ranks = job.start(EVERYONE, work)
    try:
        assert wait_until(lambda: len(list(tmp_path.glob("ready *"))) == len(HOSTS), 60)
        listed = subprocess.check_output(hosts.hosts[0].command("cat", "/proc/net/unix"), text=True)
        assert len(set(re.findall(r"perseus-status-\d+-(\w+)", listed))) == 3
        assert len(ranks_seen_from(hosts.hosts[0])) == len(HOSTS)
    finally:
        (tmp_path / "go").touch()
    job.collect(ranks)


def as_user(user, action):
    """Returns whether the action succeeds in a child of that user."""
    if (child := os.fork()) == 0:
        try:
            os.setresuid(user, user, user)
            os._exit(0 if action() else 1)
        finally:
            os._exit(2)
    return {0: True, 1: False}[os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])]


def test_only_the_jobs_user_is_served(job):
    def is_answered(name):
        with socket.socket(socket.AF_UNIX) as link, contextlib.suppress(ConnectionError):
            link.connect(f"\0{name}")
            link.send(b"1")
            return bool(link.recv(1))

    def work():
        ((name, *_),) = sockets.find().values()
        return [as_user(user, lambda: is_answered(name)) for user in (os.geteuid(), NOBODY)]

    assert job.collect(job.start([0], work)) == [[True, False]]


def test_bad_clients_harm_nothing(job, hosts):
    def work():
        ((name, *_),) = sockets.find().values()
        links = [socket.socket(socket.AF_UNIX) for _ in range(40)]
        for link, request in zip(links, [b"", b"1", b"\xff" * 5000, b"0"] * 10):
            link.connect(f"\0{name}")
            with contextlib.suppress(ConnectionError):
                link.send(request)
        (found,) = client.ask_all(True, 30)
        for link in links:
            link.close()
        return sum(each.answered for each in found.ranks)

    assert job.collect(job.start([1], work)) == [len(HOSTS)]


def test_a_host_with_no_job_says_so(job, hosts):
    plain, for_scripts = status(hosts.hosts[3]), status(hosts.hosts[3], "--json")
    assert (plain.returncode, plain.stdout) == (1, "") and "no job of this user" in plain.stderr
    assert (for_scripts.returncode, json.loads(for_scripts.stdout)) == (1, {"jobs": []})


def test_a_terminal_is_updated_until_the_job_ends(job, hosts):
    ours, theirs = pty.openpty()
    command, shown = hosts.hosts[2].command(*STATUS), bytearray()

    def has_shown(text, count):
        if select.select([ours], [], [], 0.1)[0]:
            shown.extend(os.read(ours, 1 << 16))
        return shown.count(text) >= count

    with subprocess.Popen(command, stdout=theirs, env=clean_environment()) as watcher:
        try:
            assert wait_until(lambda: has_shown(b"5 ranks on 3 hosts", 2), 60)
            job.forget_job()
            job.run(lambda: hvd.shutdown())
            assert wait_until(lambda: has_shown(b"No job is running any more", 1), 60)
            assert watcher.wait(30) == 0
        finally:
            watcher.kill()
            os.close(ours), os.close(theirs)


def test_a_small_terminal_keeps_the_ranks_that_are_waited_for():
    def rank(number):
        share = 0.0 if number == 700 else 0.5
        return client.Rank(number, "h", number != 900, 1, 5, 0.1, 0.1, share, 0.0)

    lines = table.table(client.Job("j", "", list(map(rank, range(1024)))), room=3)
    assert [line.split()[0] for line in lines[2:-1]] == ["0", "700", "900"]
    assert lines[-1].startswith("and 1021 more ranks")
