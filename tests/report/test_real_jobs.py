"""Reports of real jobs."""

import os
import signal
import statistics
import time

import pytest
import torch

import perseus
import perseus.torch.horovod as hvd
from support import launchers
from support.groups import run_in_group
from support.jobs import CONFORMANCE, THREE_RANKS, TWO_RANKS, Shape
from support.processes import wait_until
from support.traces import ms, report
from support.training import sgd

TWO_HOSTS = Shape(launchers.by_hand_on_hosts, (0, 1))


def layers(width):
    return torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(4)))


def make_steps(model, optimizer, width, steps, pause=0):
    """Returns their median in ms."""
    times = []
    for _ in range(steps):
        began = time.monotonic()
        time.sleep(pause)
        optimizer.zero_grad()
        model(torch.ones(4, width)).sum().backward()
        optimizer.step()
        times.append(time.monotonic() - began)
    return 1000 * statistics.median(times[1:])


def train(width=64, steps=8, late_rank=None):
    model = layers(width)
    optimizer = hvd.DistributedOptimizer(sgd(model), model.named_parameters())
    return make_steps(model, optimizer, width, steps, 0.15 * (hvd.rank() == late_rank))


def recorded(path, program, *arguments, **options):
    perseus.start_timeline(path)
    result = program(*arguments, **options)
    perseus.stop_timeline()
    return result


@pytest.mark.parametrize(
    "variables",
    [{}, pytest.param({"PERSEUS_WIRE_BITS": "32"}, marks=pytest.mark.slow)],
    ids=["default", "32 bits"],
)
def test_the_estimate_for_8_bits_is_within_a_fifth(pools, get_network, tmp_path, variables):
    """In 8 bits the link takes 280 ms a step, beside which a busy machine's delays are small."""
    path, pool = tmp_path / "trace.json", pools[TWO_HOSTS]
    # With a queue each way, acknowledgements wait behind data, and steps vary by a third.
    with get_network().hosts[0].slowed("8mbit", "8kb", "1s", only_sending=True):
        before = pool.configure(**variables).run(recorded, path, train, 256)[0]
        after = pool.configure(PERSEUS_WIRE_BITS="8").run(train, 256)[0]
    page = report(path)
    assert page.estimates["PERSEUS_WIRE_BITS=8"] == pytest.approx(after, rel=0.2)
    assert page.step == pytest.approx(before, rel=0.2) and before > 1.4 * after
    rates = [row["On the link"].split() for row in page.rows("buckets")]
    assert rates and all(4 < float(rate) < 10 and unit == "Mbit/s" for rate, unit in rates)


@pytest.mark.oldest
def test_a_straggler_is_named(pools, tmp_path):
    path = tmp_path / "trace.json"
    pools[THREE_RANKS].configure().run(recorded, path, train, late_rank=1)
    page = report(path)
    assert "The slowest is rank 1 on" in page.text and "most before backward" in page.text
    waits = [ms(row["Waiting"]) + ms(row["Exposed"]) for row in page.rows("ranks")]
    assert min(waits[0], waits[2]) > waits[1] + 100
    assert not [each for each in page.estimates if "PERSEUS" in each]
    assert __file__ in page.rows("sites")[0]["Call"]


def test_the_timeline_of_rank_0_in_a_job_that_is_killed(pools, tmp_path):
    path = tmp_path / "trace.json"
    pool = pools[TWO_RANKS].configure(HOROVOD_TIMELINE=str(path))
    pool.run(train)
    assert wait_until(lambda: path.read_text().count('"name":"step","ph":"E"') == 8, 30)
    assert wait_until(lambda: path.read_text().endswith("]\n"), 30)
    os.kill(pool.pid(0), signal.SIGKILL)
    pool.kill()
    page = report(path)
    assert "Only rank 0" in page.text and page.step > 0
    assert "8 parameters" in page.rows("buckets")[0]["Name"]


def test_buckets_on_nccl(pools, tmp_path):
    path = tmp_path / "trace.json"
    shape, variables = CONFORMANCE["GPU, NCCL, 2 ranks"]
    pools[shape].configure(**variables, HOROVOD_AUTOTUNE="0").run(recorded, path, train)
    page = report(path)
    assert [(row["In a step"], row["Size"]) for row in page.rows("buckets")] == [("1", "66.6 kB")]
    assert "runs ahead of the GPU" in page.text


@pytest.mark.recent_torch
def test_the_buckets_of_fsdp(pools, tmp_path):
    def program():
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        model, mesh = layers(64), init_device_mesh("cpu", (2,))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        make_steps(model, sgd(model), 64, 6)

    path = tmp_path / "trace.json"
    run_in_group(pools[TWO_HOSTS].configure(), "perseus", program, PERSEUS_TIMELINE=str(path))
    assert wait_until(lambda: path.read_text().count('"name":"step","ph":"E"') == 2 * 6, 30)
    rows = [(row["Name"], row["In a step"], row["Sent"]) for row in report(path).rows("buckets")]
    assert rows == [("unnamed reducescatter", "4", "8.32 kB")]
