"""Each function returns the command lines that start a job."""

import collections
import functools
import itertools
import shutil
import socket
import subprocess
import sys

import pytest

from support.hosts import MPI_OVER_TCP
from support.processes import Processes

_store_ports = itertools.count(29500)  # in the hosts' own namespaces, where all are free


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def alone(size, command):
    assert size == 1
    return [command]


def perseusrun(size, command):
    return [[sys.executable, "-m", "perseus.launch", "-np", str(size), *command]]


def run_perseusrun(*arguments, **options):
    return Processes([[sys.executable, "-m", "perseus.launch", *arguments]], **options)


def torchrun(size, command):
    options = [f"--nproc-per-node={size}", f"--master-port={free_port()}", "--no-python"]
    return [[sys.executable, "-m", "torch.distributed.run", *options, *command]]


def torch_launch(size, command):
    """The forerunner of torchrun. It would put --local-rank before the command's own arguments."""
    options = [f"--nproc-per-node={size}", f"--master-port={free_port()}", "--no-python"]
    return [[sys.executable, "-m", "torch.distributed.launch", "--use-env", *options, *command]]


def by_hand(size, command):
    """With no launcher that would end the job when a rank fails."""
    job = [f"WORLD_SIZE={size}", "MASTER_ADDR=127.0.0.1", f"MASTER_PORT={free_port()}"]
    return [["env", *job, f"RANK={rank}", f"LOCAL_RANK={rank}", *command] for rank in range(size)]


@functools.cache
def is_open_mpi():
    version = subprocess.run(["mpirun", "--version"], capture_output=True, text=True, timeout=30)
    return "HYDRA" not in version.stdout


def require_mpirun():
    if not shutil.which("mpirun"):
        pytest.skip("there is no mpirun on PATH")


def mpirun(size, command):
    require_mpirun()
    return [["mpirun", "-np", str(size), *command]]


def by_hand_on_hosts(network, host_of_rank, command):
    """With the variables that torchrun would set on each host."""
    hosts = [network.hosts[index] for index in host_of_rank]
    job = [
        f"WORLD_SIZE={len(hosts)}",
        f"MASTER_ADDR={hosts[0].address}",
        f"MASTER_PORT={next(_store_ports)}",
    ]
    return [host.command("env", *job, f"RANK={rank}", *command) for rank, host in enumerate(hosts)]


def srun_on_hosts(network, host_of_rank, command):
    """With the variables that Slurm's srun sets when it offers no MPI."""
    hosts = [network.hosts[index] for index in host_of_rank]
    subnet = hosts[0].address.rpartition(".")[0]
    job = [
        f"SLURM_JOB_ID={next(_store_ports)}",
        "SLURM_STEP_ID=0",
        f"SLURM_STEP_NUM_TASKS={len(hosts)}",
        f"SLURM_STEP_NODELIST={subnet}.[1-{len(set(hosts))}]",
    ]
    return [
        host.command("env", *job, f"SLURM_PROCID={rank}", *command)
        for rank, host in enumerate(hosts)
    ]


def mpirun_on_hosts(network, host_of_rank, command):
    require_mpirun()
    assert list(host_of_rank) == sorted(host_of_rank)
    counts = collections.Counter(host_of_rank)
    slots = ",".join(f"{network.hosts[index].address}:{count}" for index, count in counts.items())
    shell = str(network.remote_shell)
    if is_open_mpi():
        options = ["-H", slots, "-bind-to", "none", "-mca", "plm_rsh_agent", shell]
        options += ["-mca", "btl_tcp_if_include", "eth0"]
    else:
        options = ["-hosts", slots, "-iface", "eth0", "-launcher", "ssh", "-launcher-exec", shell]
    over_tcp = ["env", *map("=".join, MPI_OVER_TCP.items())]
    start = [*over_tcp, "mpirun", *options, "-np", str(len(host_of_rank)), *command]
    return [network.hosts[0].command(*start)]
