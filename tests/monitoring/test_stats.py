import dataclasses
import os
import re
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as Ddp

import perseus
import perseus.torch.horovod as hvd
from perseus.errors import SettingsError
from perseus.runtime import stats
from perseus.runtime.paths import path_for
from support import stuck
from support.front_ends import FRONT_ENDS, GRADIENT_BYTES, run_with
from support.groups import run_in_group
from support.jobs import CONFORMANCE, TCP_HOSTS, TWO_RANKS, on_hosts
from support.pool import environment
from support.processes import wait_until
from support.training import OneOfTheRanks, loss_of, network, sgd, train

COUNTERS = [each.name for each in dataclasses.fields(perseus.Stats) if each.name != "settings"]


def growth(action):
    before = perseus.stats()
    action()
    after = perseus.stats()
    return perseus.Stats(*(getattr(after, x) - getattr(before, x) for x in COUNTERS))


def test_before_any_job_all_is_zero_and_torch_is_not_loaded():
    script = "import perseus, sys; print(perseus.stats(), 'torch' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60)
    assert re.fullmatch(r"Stats\((\w+=0(\.0)?, ){9}settings=\{\}\) False\n", output)


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_steps_and_their_bytes(pools, front_end):
    def work(step):
        return growth(lambda: [step() for _ in range(5)])

    for found in run_with(pools[TWO_RANKS].configure(), front_end, work):
        assert (found.steps, found.bytes_reduced) == (5, 5 * GRADIENT_BYTES)
        assert found.bytes_sent == found.bytes_received == found.resends == 0


def test_only_sums_count_as_reduced(job_on_each_transport):
    def work():
        hvd.allreduce(torch.ones(5))
        hvd.grouped_allreduce([torch.ones(2), torch.ones(1, dtype=torch.float64)])
        hvd.reducescatter(torch.ones(hvd.size()))
        hvd.allgather(torch.ones(100)), hvd.broadcast(torch.ones(100), 0), hvd.barrier()

    job = job_on_each_transport
    assert {each.bytes_reduced for each in job.run(growth, work)} == {36 + 4 * job.size}


@pytest.mark.parametrize("accumulated", ["1", "3"])
def test_optimizers_that_take_turns_make_one_step(pools, accumulated):
    def three_steps_twice(wrap):
        for _ in range(2):
            models = [network(), network()]
            pairs = [wrap(each) for each in models]
            for step in range(3):
                for model, optimizer in pairs:
                    loss_of(model, step)(hvd.rank()).backward()
                    optimizer.step()
                    optimizer.zero_grad()

    def with_horovod(model):
        return model, hvd.DistributedOptimizer(sgd(model), model.named_parameters())

    def work():
        wraps = (with_horovod, lambda model: (Ddp(model), sgd(model)))
        return [growth(lambda wrap=wrap: three_steps_twice(wrap)).steps for wrap in wraps]

    variables = {"PERSEUS_ACCUMULATE_N_STEPS": accumulated}
    job = pools[TWO_RANKS].configure(**variables)
    assert run_in_group(job, "gloo", work, **variables) == [[6, 6]] * 2


@pytest.mark.parametrize(
    "kind", ["TCP, two levels", "TCP, flat", "Gloo, two levels", "MPI, two levels"]
)
def test_the_bytes_sent_are_those_that_leave_the_host(pools, get_network, kind):
    shape, variables = CONFORMANCE[kind]
    job, found = pools[shape].configure(**variables), []

    def reduce():
        found.extend(job.run(growth, lambda: hvd.allreduce(torch.ones(4 << 20))))

    counted = get_network().hosts[0].bytes_sent_by(reduce)["eth0"]
    sent = sum(x.bytes_sent for x, host in zip(found, shape.host_of_rank) if host == 0)
    assert 16 << 20 <= sent <= counted < 1.1 * sent
    assert sum(x.bytes_sent for x in found) == sum(x.bytes_received for x in found)


def test_an_optimizer_need_not_be_hashable():
    class Odd:
        __hash__ = None

    optimizer = Odd()
    assert growth(lambda: [stats.note_step(optimizer) for _ in range(3)]).steps == 3


def test_a_wait_in_ddps_broadcast_of_buffers_counts(pools, tmp_path):
    def work():
        model = Ddp(torch.nn.BatchNorm1d(2))
        for _ in range(3):  # the second pass also waits to agree on its buckets
            model(torch.rand(4, 2)).sum().backward()
        if dist.get_rank() == 0:
            stuck.asleep(tmp_path / "go")
            time.sleep(0.7)
        else:
            (tmp_path / "go").touch()
        return growth(lambda: model(torch.rand(4, 2))).seconds_waited

    assert run_in_group(pools[TWO_RANKS].configure(), "gloo", work)[1] > 0.5


def test_a_late_rank_is_waited_for_and_a_slow_link_is_exposed(pools, get_network, tmp_path):
    def wait_for_rank_1():
        if hvd.rank() == 1:
            stuck.asleep(tmp_path / "go")
            time.sleep(1)
        elif hvd.rank() == 0:
            (tmp_path / "go").touch()
        hvd.barrier()

    def hide_behind_work():
        handle = hvd.allreduce_async(torch.ones(1 << 18))
        while not hvd.poll(handle):
            time.sleep(0.01)
        hvd.synchronize(handle)

    job = pools[TCP_HOSTS].configure()
    late = job.run(growth, wait_for_rank_1)
    assert late[0].seconds_waited > 0.9 and late[0].seconds_exposed == 0
    assert late[1].seconds_waited < late[0].seconds_waited - 0.5
    with get_network().hosts[0].slowed():  # 1 MB/s, for over 1 MiB
        shown = job.run(growth, lambda: hvd.allreduce(torch.ones(1 << 18)))[0]
        hidden = job.run(growth, hide_behind_work)[0]
    assert shown.seconds_communicating + 1e-9 >= shown.seconds_exposed > 1 > shown.seconds_waited
    assert hidden.seconds_communicating > 1 and hidden.seconds_exposed == 0


@pytest.mark.parametrize("kind", ["2 ranks", "GPU, NCCL, 2 ranks"])
def test_a_piece_that_overflows_is_a_resend(pools, kind):
    def work():
        model = network()
        optimizer = hvd.DistributedOptimizer(sgd(model), model.named_parameters())

        def step(scale):
            (loss_of(model, 0)(hvd.rank()) * scale).backward()
            optimizer.synchronize()
            optimizer.zero_grad()

        return [growth(lambda scale=scale: step(scale)).resends for scale in (1, 1e9)]

    shape, variables = CONFORMANCE[kind]
    job = pools[shape].configure(**{**variables, "PERSEUS_ALLREDUCE_DTYPE": "0"})
    assert job.run(work) == [[0, 1]] * 2


def test_the_settings_are_those_in_force(pools):
    def work():
        before, model = perseus.stats().settings, network()
        train(OneOfTheRanks(), model, hvd.DistributedOptimizer(sgd(model)), range(8))
        return before, perseus.stats().settings

    shape, variables = on_hosts(0, 1)
    job = pools[shape].configure(**variables, PERSEUS_WIRE_BITS="auto", HOROVOD_AUTOTUNE="off")
    before, after = job.run(work)[1]
    assert before["PERSEUS_WIRE_BITS"] == "auto" and after["PERSEUS_WIRE_BITS"] in (8, 16, 32)
    assert before["HOROVOD_AUTOTUNE"] is False and before["PERSEUS_REPLICA_CHECK"] == "warn"
    assert "PERSEUS_ALLREDUCE_DTYPE" not in before


def samples_in(path):
    """As Prometheus's own client reads them."""
    from prometheus_client.parser import text_string_to_metric_families

    families = text_string_to_metric_families(path.read_text())
    return [sample for family in families for sample in family.samples]


def steps_in(path):
    return next(each.value for each in samples_in(path) if each.name == "perseus_steps_total")


def test_each_rank_keeps_a_file_of_metrics(pools, tmp_path):
    def work():
        model = network()
        train(OneOfTheRanks(), model, hvd.DistributedOptimizer(sgd(model)))
        return perseus.stats().steps

    def end():
        work()
        hvd.shutdown()
        return perseus.stats()

    folder = tmp_path / 'a "b"\\\nc'
    folder.mkdir()
    paths = [folder / "job.prom", folder / "job.rank1.prom"]
    job = pools[TWO_RANKS].configure(PERSEUS_METRICS_FILE=str(paths[0]))
    job.forget_job()
    steps = job.run(work)
    assert wait_until(lambda: list(map(steps_in, paths)) == steps, 30)
    for rank, (path, final) in enumerate(zip(paths, job.run(end))):
        samples = samples_in(path)
        assert {each.labels["rank"] for each in samples} == {str(rank)}
        counters = {each.name: each.value for each in samples if "variable" not in each.labels}
        assert counters == {f"perseus_{x}_total": getattr(final, x) for x in COUNTERS}
        shown = {x.labels["variable"]: x.labels["value"] for x in samples if "value" in x.labels}
        assert (shown["PERSEUS_METRICS_FILE"], shown["PERSEUS_WIRE_BITS"]) == (str(paths[0]), "16")
    assert sorted(folder.iterdir()) == paths


def test_the_name_may_say_where_the_rank_goes():
    assert str(path_for("/m/{rank}/{x}.prom", 0)) == "/m/0/{x}.prom"
    assert str(path_for("/m.d/metrics", 12)) == "/m.d/metrics.rank12"


def test_a_ddp_job_has_the_file_too(pools, tmp_path):
    def work(step):
        return dist.get_rank(), perseus.stats().steps

    path = tmp_path / "{rank}.prom"
    found = run_with(pools[TWO_RANKS].configure(), "DDP", work, PERSEUS_METRICS_FILE=str(path))
    assert found == [(rank, steps_in(tmp_path / f"{rank}.prom")) for rank in range(2)]


@pytest.mark.parametrize("name", ["no/such/folder", "folder", "pipe"])
def test_a_file_that_one_rank_cannot_write_stops_all_at_the_start(pools, tmp_path, name):
    def start():
        variables = {"PERSEUS_METRICS_FILE": f"{tmp_path / name}{{rank}}"} if hvd.rank() else {}
        hvd.shutdown()
        with environment(variables), pytest.raises(SettingsError, match="PERSEUS_METRICS_FILE is"):
            hvd.init()

    (tmp_path / "folder1").mkdir()
    os.mkfifo(tmp_path / "pipe1")
    job = pools[TWO_RANKS].configure()
    job.forget_job()
    job.run(start)
    assert (tmp_path / "pipe1").is_fifo()


def test_a_folder_that_goes_away_draws_one_warning_and_stops_no_reset(pools, tmp_path):
    def restart():
        with environment(variables):
            hvd.init()

    (folder := tmp_path / "folder").mkdir()
    variables = {"PERSEUS_METRICS_FILE": str(folder / "m"), "PERSEUS_TIMELINE": str(folder / "t")}
    job = pools[TWO_RANKS].configure(**variables)
    job.forget_job()
    before = len(job.printed())
    folder.rename(tmp_path / "elsewhere")
    assert wait_until(lambda: job.processes.output[before:].count("cannot be updated") == 2, 30)
    assert job.run(lambda: (hvd.allreduce(torch.ones(1)).item(), hvd.shutdown())) == [(1, None)] * 2
    assert job.printed()[before:].count("cannot be updated: No such file") == 2
    assert job.printed_by(job.run, restart).count("which cannot be written: No such file") == 3
