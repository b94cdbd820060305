"""How a DDP script, or one on the backend, starts, fails and ends."""

import os
import signal
import sys
import textwrap
import time

import pytest

from support import launchers, warm
from support.groups import HAS_BACKEND
from support.processes import TESTS, Processes, wait_until

START = """
import os, signal, sys, time, torch, torch.distributed as dist
from datetime import timedelta
import perseus
from torch.nn.parallel import DistributedDataParallel as Ddp
rank = int(os.environ.get("RANK", 0))

def train(ddp, steps=2):
    for _ in range(steps):
        ddp(torch.ones(2, 3)).sum().backward()

def model(**options):
    return Ddp(torch.nn.Linear(3, 3), **options)
"""


def start(size, program, launcher=launchers.by_hand, **variables):
    command = [warm.python(), "-c", START + textwrap.dedent(program)]
    return Processes(launcher(size, command), GLOO_SOCKET_IFNAME="lo", **variables)


def python(program):
    return Processes([[sys.executable, "-c", textwrap.dedent(program)]]).succeed()


def test_its_hosts_are_those_of_perseusruns_list():
    program = START + "dist.init_process_group('gloo')\ntrain(ddp := model())"
    flags = "-np", "2", "-H", "127.0.0.1:1,127.0.0.2:1", warm.python(), "-c", program
    output = launchers.run_perseusrun(*flags, GLOO_SOCKET_IFNAME="lo").succeed()
    assert "2 ranks on 2 hosts" in output and "blocks of 16 bits between hosts" in output


def test_the_import_is_light_and_may_come_first():
    python("""
        import importlib.util, sys
        before = set(sys.modules)
        import perseus
        added = set(sys.modules) - before - {"__future__"}
        assert added == {"perseus", "perseus._after_import"}, added
        assert importlib.util.find_spec("torch").origin and "torch" not in sys.modules
        import torch
        assert type(torch.__loader__).__name__ == "SourceFileLoader"
        assert "perseus" in torch.distributed.Backend.backend_list
        assert hasattr(torch.nn.parallel.DistributedDataParallel.__init__, "__wrapped__")
        assert "perseus._core" not in sys.modules
        assert not [each for each in sys.meta_path if "perseus." in type(each).__module__]
    """)


def test_the_backend_names_the_torch_that_it_needs():
    older = "torch.__version__ = '2.6.0'" if HAS_BACKEND else ""
    job = start(1, f"{older}\ndist.init_process_group('perseus')").finish()
    assert 'the backend "perseus" needs torch 2.7 or newer, and this is 2.' in job.output


BACKENDS = ["gloo", "perseus"] if HAS_BACKEND else ["gloo"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_group_can_be_made_again_and_leaves_nothing(backend):
    job = start(
        2,
        f"""
        import gc, socket
        def usage():
            return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))
        for turn in range(4):
            dist.init_process_group({backend!r}, "tcp://127.0.0.1:" + os.environ[f"PORT{{turn}}"],
                                    rank=rank, world_size=2)
            train(model())
            dist.barrier()
            time.sleep(0.1)  # see _recent_groups in support/groups.py
            dist.destroy_process_group()
            gc.collect()
            first = first if turn else usage()
        deadline = time.monotonic() + 20
        while usage()[0] > first[0] or usage()[1] > first[1]:
            assert time.monotonic() < deadline, (usage(), first)
        """,
        **{f"PORT{turn}": str(launchers.free_port()) for turn in range(4)},
    )
    assert job.succeed().count("2 ranks on 1 host") == 4
    assert "at shutdown" not in job.output


@pytest.mark.parametrize("backend", BACKENDS)
def test_ranks_that_multiprocessing_forks_end_in_order(backend, tmp_path):
    job = start(
        1,
        f"""
        def work(rank):
            dist.init_process_group({backend!r}, "file://{tmp_path}/store", rank=rank, world_size=2)
            ddp = model()
            train(ddp)
            loader = torch.utils.data.DataLoader(range(2), num_workers=1)
            assert len(list(loader)) == 2
            train(ddp)
            time.sleep(0.3 * rank)
        torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
        """,
    )
    assert "2 ranks on 1 host" in job.succeed()
    assert "at shutdown" not in job.output


FAULTS = {
    "killed": ("os.kill(os.getpid(), signal.SIGKILL)", "is gone"),
    "raises": ("raise KeyError", "after an exception"),
    "exits": ("sys.exit()", "or exited"),
    "frozen": ("print('pid', os.getpid()); os.kill(os.getpid(), signal.SIGSTOP)", "is frozen"),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_lost_rank_of_a_subgroup_is_named_by_its_global_rank(backend, fault, tmp_path):
    action, words = FAULTS[fault]
    job = start(
        3,
        f"""
        dist.init_process_group({backend!r})
        group = dist.new_group([0, 2])
        ddp = rank == 1 or model(process_group=group)
        rank == 1 or train(ddp)
        open(f"{tmp_path}/{{rank}}", "w").close()
        while len(os.listdir("{tmp_path}")) < 3:
            time.sleep(0.01)
        if rank == 2:
            {action}
        if rank == 0:
            train(ddp)
        """,
        GLOO_TIMEOUT_SECONDS="4" if fault == "frozen" else "60",
    )
    assert wait_until(lambda: job.codes[0] is not None, 50), job.output
    if fault == "frozen":
        os.kill(int(job.output.split("pid ")[1].split()[0]), signal.SIGKILL)
    [error] = [line for line in job.finish().output.splitlines() if "perseus.errors." in line]
    assert ": rank 2 on host " in error
    assert words in error


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_groups_timeout_names_a_rank_that_does_not_come(backend, tmp_path):
    job = start(
        2,
        f"""
        dist.init_process_group({backend!r})
        dist.barrier()
        ddp = model(process_group=dist.new_group(timeout=timedelta(seconds=8)))
        train(ddp)
        while rank == 1 and not os.path.exists("{tmp_path}/done"):
            time.sleep(0.05)
        rank or train(ddp)
        """,
    )
    assert wait_until(lambda: job.codes[0], 60), job.output
    (tmp_path / "done").touch()
    assert "rank 1 on host" in job.finish().output
    assert "has not submitted 'DDP model 1." in job.output
    assert "within the timeout of the process group" in job.output


@pytest.mark.recent_torch
def test_the_backend_serves_some_ranks_after_others_have_ended():
    job = start(
        3,
        """
        dist.init_process_group("perseus")
        group = dist.new_group([1, 2])
        if rank:
            time.sleep(0.3)
            train(model(process_group=group))
            (dist.send if rank == 1 else dist.recv)(tensor := torch.tensor([rank]), 3 - rank)
            assert tensor == 1
            dist.irecv(tensor).get_future()  # which nobody will send
            dist.destroy_process_group()
        """,
    )
    assert "at shutdown" not in job.succeed()


@pytest.mark.recent_torch
def test_a_receive_from_a_rank_that_has_ended_names_it():
    program = """
        dist.init_process_group("perseus")
        rank or dist.recv(torch.zeros(1), 1, tag=5)
    """
    job = start(2, program).finish()
    assert job.codes == [1, 0]
    assert "has destroyed its process group or exited, and never submitted " in job.output
    assert "'message 1 with tag 5 from rank 1 to rank 0 in group 0'" in job.output


@pytest.mark.recent_torch
def test_a_receive_waits_for_a_busy_rank_but_not_in_a_circle():
    program = """
        dist.init_process_group("perseus")
        if rank == 0:
            time.sleep(4)
            dist.send(torch.ones(1), 1)
        elif rank == 1:
            print("received from", dist.recv(torch.zeros(1), 0))
        dist.barrier()
        dist.recv(torch.zeros(1), (rank + 1) % 3)
    """
    job = start(3, program, GLOO_TIMEOUT_SECONDS="3").finish()
    assert "received from 0" in job.output
    assert job.codes == [1, 1, 1]
    assert "rank 2: waiting for 'message 1 with tag 0 from rank 0 to rank 2" in job.output


@pytest.mark.recent_torch
def test_a_rank_with_a_future_may_be_busy():
    program = """
        dist.init_process_group("perseus")
        side = dist.new_group()
        future = rank or dist.all_reduce(torch.ones(1), group=side, async_op=True).get_future()
        rank or time.sleep(3.5)
        dist.barrier()
        dist.all_reduce(torch.ones(1), group=side) if rank else future.wait()
    """
    assert "different operations" not in start(2, program, GLOO_TIMEOUT_SECONDS="3").succeed()


@pytest.mark.recent_torch
def test_a_rank_that_fails_does_not_wait_for_the_others():
    program = """
        dist.init_process_group("perseus")
        sys.exit(3) if rank else time.sleep(100)
    """
    job = start(2, program)
    assert wait_until(lambda: job.codes[1] == 3, 60), job.output
    job.stop()


@pytest.mark.recent_torch
def test_an_exit_that_was_caught_is_no_failure():
    """Each of the last ranks catches it in its own way, and must then wait for the first two."""
    program = """
        import threading
        dist.init_process_group("perseus")
        pair = dist.new_group([0, 1])
        if rank == 2:
            thread = threading.Thread(target=sys.exit, args=[2])
            thread.start()
            thread.join()
        try:
            rank < 2 or sys.exit(2)
        except SystemExit as error:
            kept = error if rank == 3 else None
        dist.barrier()
        if rank < 2:
            time.sleep(1)
            dist.all_reduce(torch.ones(1), group=pair)
    """
    start(4, program).succeed()


@pytest.mark.recent_torch
def test_ctrl_c_ends_a_rank_that_waits_on_the_backend():
    program = """
        dist.init_process_group("perseus")
        print("ready")
        time.sleep(100) if rank else dist.barrier()
    """
    job = start(2, program)
    assert wait_until(lambda: job.output.count("ready") == 2, 60), job.output
    time.sleep(0.1)
    job.children[0].send_signal(signal.SIGINT)
    assert wait_until(lambda: job.codes[0], 30), job.output
    job.stop()
    assert "KeyboardInterrupt" in job.output


@pytest.mark.recent_torch
def test_torchrun_restarts_the_ranks():
    program = """
        dist.init_process_group("perseus")
        train(model())
        assert rank == 0 or os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"
        train(model())
    """

    def restarting(size, command):
        [line] = launchers.torchrun(size, command)
        return [[*line[:3], "--max-restarts=1", *line[3:]]]

    assert start(2, program, restarting).succeed().count("2 ranks on 1 host") == 2


@pytest.mark.recent_torch
def test_a_hugging_face_trainer(tmp_path):
    command = [warm.python(), "-m", "support.trainer_program", tmp_path]
    job = Processes(
        launchers.by_hand(2, command), TESTS, GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1"
    )
    assert "2 ranks on 1 host" in job.succeed(240)
