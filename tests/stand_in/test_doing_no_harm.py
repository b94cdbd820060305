"""What Perseus leaves alone, and how little of the machine it takes."""

import shutil
import subprocess
import sys

import pytest
import torch

import perseus.torch.horovod as hvd
from perseus.transport import nccl
from support import gpu, launchers
from support.feed import Feed, assert_all_close, gradients_at
from support.jobs import TWO_RANKS
from support.pool import Pool
from support.processes import Processes

pytestmark = pytest.mark.gpu


def test_importing_sets_no_variable_of_nccl():
    script = """
import os, torch, torch.distributed as dist
torch.version.cuda = "13.0"
before = dict(os.environ)
import perseus.torch.horovod as hvd
hvd.init()
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
assert {name for name in os.environ if "NCCL" in name} <= set(before)
"""
    Processes([[sys.executable, "-c", script]], GLOO_SOCKET_IFNAME="lo").succeed()


@pytest.fixture
def eight_ranks_in_64_mb():
    gpu.require()
    mount = ["unshare", "--mount", "sh", "-c"]
    mount += ['mount -t tmpfs -o size=64m none /dev/shm && exec "$@"', "sh"]
    if subprocess.run([*mount, "true"], capture_output=True, check=False).returncode:
        pytest.skip("it takes root to mount a /dev/shm")

    def launch(command):
        return [[*mount, *each] for each in launchers.perseusrun(8, command)]

    pool = Pool(8, launch)
    yield pool
    pool.kill()


def test_eight_ranks_train_in_64_mb_of_shared_memory(eight_ranks_in_64_mb):
    def train():
        feed = Feed([(1000,)] * 4)
        for step, found in enumerate(feed.train(range(3))):
            assert_all_close(found, [g.mean(0) for g in gradients_at(step, feed.shapes)])
        return shutil.disk_usage("/dev/shm").total, gpu.count("communicators")

    job = eight_ranks_in_64_mb.configure(**gpu.variables(), HOROVOD_FUSION_THRESHOLD="0")
    assert job.run(train) == [(64 << 20, 1)] * 8


PORT = {
    "sys/class/infiniband/mlx5_0/ports/1/state": "4: ACTIVE\n",
    "sys/class/infiniband/mlx5_0/device/infiniband_verbs/uverbs0/dev": "231:192\n",
}
NODE = {"dev/infiniband/uverbs0": ""}


@pytest.mark.parametrize(
    ("files", "variables", "expected"),
    [
        ({}, {}, False),
        ({**PORT, **NODE}, {}, True),
        (PORT, {}, False),
        ({**PORT, **NODE, "sys/class/infiniband/mlx5_0/ports/1/state": "1: DOWN\n"}, {}, False),
        ({**PORT, **NODE}, {"NCCL_IB_DISABLE": "1"}, False),
        ({**PORT, **NODE}, {"NCCL_NET": "Socket"}, False),
        ({**PORT, **NODE, "nccl.conf": "# ours\r\nNCCL_IB_DISABLE=1\r\n"}, {}, False),
        ({**PORT, **NODE, "nccl.conf": "NCCL_IB_DISABLE=1"}, {"NCCL_IB_DISABLE": "0"}, True),
        ({"dev/cxi0": ""}, {}, True),
    ],
    ids=["none", "up", "no access", "down", "off", "sockets", "file", "overruled", "Slingshot"],
)
def test_whether_a_host_has_rdma(tmp_path, monkeypatch, files, variables, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(nccl, "_SYSTEM", tmp_path)
    for name, value in {"NCCL_CONF_FILE": str(tmp_path / "nccl.conf"), **variables}.items():
        monkeypatch.setenv(name, value)
    assert nccl.has_rdma() is expected


@pytest.mark.parametrize(
    ("options", "is_exact"),
    [({}, True), ({"hosts": [0, 1], "rdma": True}, True), ({"hosts": [0, 1]}, False)],
    ids=["one host", "RDMA", "TCP"],
)
def test_gradients_are_exact_by_default_except_on_tcp(pools, options, is_exact):
    def reduce():
        weight = torch.nn.Parameter(torch.zeros(1))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=0))
        weight.backward(torch.tensor([1 + 2.0**-20]))
        optimizer.step()
        return weight.grad.item()

    found = pools[TWO_RANKS].configure(**gpu.variables(**options)).run(reduce)
    assert found == [1 + is_exact * 2.0**-20] * 2
