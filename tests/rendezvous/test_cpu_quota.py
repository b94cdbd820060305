"""Ranks spin only if each has a core's worth of time. Under a quota, spinning uses it up."""

import math
import os
import sys

import pytest

from perseus.transport import resources
from support.processes import Processes

_CORES_FOR_THE_CORE = """
from perseus import _core
from perseus.runtime import current
start = _core.start
_core.start = lambda topology, options, *rest: print("cores", options.cores) or start(
    topology, options, *rest
)
current.init()
"""


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ("echo max 100000 > cpu.max", 2),
        ("echo 150000 100000 > cpu.max", 1),
        ("echo 20000 100000 > cpu.max", 1),
    ],
)
def test_the_core_is_told_of_a_pods_quota(get_network, files, cores):
    pod = f'mount -t tmpfs none /sys/fs/cgroup && (cd /sys/fs/cgroup && {files}) && exec "$@"'
    job = [sys.executable, "-m", "perseus.launch", "-np", "2", sys.executable, "-c"]
    two_cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    command = ["taskset", "-c", two_cores, "sh", "-c", pod, "sh", *job, _CORES_FOR_THE_CORE]
    output = Processes([get_network().hosts[0].command(*command)]).succeed()
    assert output.count(f"cores {cores}\n") == 2


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, 2.5),
        ("0::/a/b", {"a/cpu.max": "400000 100000", "a/b/cpu.max": "50000 100000"}, 0.5),
        ("0::/out/of/sight", {"cpu.max": "300000 100000"}, 3),
        ("2:cpu,cpuacct:/pod", {"cpu/cpu.cfs_quota_us": "200", "cpu/cpu.cfs_period_us": "100"}, 2),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, math.inf),
        ("3:cpuset:/", {}, math.inf),
    ],
)
def test_the_tightest_quota_above_a_process(tmp_path, monkeypatch, membership, files, quota):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(resources, "_CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "_MEMBERSHIPS", tmp_path / "membership")
    assert resources.cpu_quota()[1] == quota


def test_ranks_share_a_quota_only_if_they_share_its_group():
    def among(*groups):
        return resources.cores_among({"cores": range(8), "quota": (x, 1.5)} for x in groups)

    assert (among(1, 1), among(1, 2), among(*range(9))) == (1.5, 3, 8)
