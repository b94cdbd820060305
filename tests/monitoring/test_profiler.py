import json
import re
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile, schedule

import perseus.torch.horovod as hvd
from perseus.errors import MismatchError
from perseus.torch.compat import profiler
from perseus.torch.ops import profiling as ranges
from support import stuck
from support.front_ends import FRONT_ENDS, GRADIENT_BYTES, run_with
from support.groups import run_in_group
from support.jobs import TWO_RANKS


@pytest.fixture
def two_ranks(pools):
    return pools[TWO_RANKS].configure()


def profiling(**options):
    return profile(activities=[ProfilerActivity.CPU], **options)


def ours(found):
    events = (each for each in found.events() if each.name.startswith("perseus"))
    return sorted(events, key=lambda each: each.time_range.start)


def names(found):
    return [each.name for each in ours(found)]


def test_every_collective_has_its_name_and_its_bytes(job_on_each_transport):
    def work():
        size = hvd.size()
        with profiling() as found:
            hvd.allreduce(torch.ones(5))
            hvd.allreduce_(torch.ones(3, dtype=torch.float64))
            hvd.synchronize(hvd.allreduce_async(torch.ones(7)))
            hvd.grouped_allreduce([torch.ones(2), torch.ones(9)])
            hvd.allgather(torch.ones(hvd.rank() + 1, 2))
            hvd.broadcast(torch.ones(6, dtype=torch.int16), 0)
            hvd.alltoall(torch.ones(size, 3))
            hvd.reducescatter(torch.ones(size, 5))
            hvd.barrier()
        hvd.allreduce(torch.ones(1))
        expected = [("allreduce", each) for each in (20, 24, 28, 44)]
        expected += [("allgather", 8 * (hvd.rank() + 1)), ("broadcast", 12)]
        expected += [("alltoall", 12 * size), ("reducescatter", 20 * size), ("barrier", 0)]
        assert names(found) == [f"perseus:{kind} ({count} bytes)" for kind, count in expected]

    job_on_each_transport.run(work)


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_each_steps_gradients_are_there(two_ranks, front_end):
    def work(step):
        with profiling() as found:
            step(), step(), step()
        return names(found)

    pattern = "reducescatter" if front_end == "FSDP" else "allreduce of gradients"
    for found in run_with(two_ranks, front_end, work):
        sizes = re.findall(rf"perseus:{pattern} \((\d+) bytes\)", "\n".join(found))
        assert sum(map(int, sizes)) == 3 * GRADIENT_BYTES


@pytest.mark.recent_torch
def test_the_backends_calls_are_there(two_ranks):
    def work():
        with profiling() as found:
            dist.all_reduce(torch.ones(3), async_op=True).wait()
            dist.all_gather([torch.ones(4), torch.ones(4)], torch.ones(4))
            dist.send(torch.ones(5), 1) if dist.get_rank() == 0 else dist.recv(torch.ones(5), 0)
        return names(found)

    for found in run_in_group(two_ranks, "perseus", work):
        assert found[:2] == ["perseus:allreduce (12 bytes)", "perseus:allgather (16 bytes)"]
        assert "perseus:broadcast (20 bytes)" in found


def test_a_range_lasts_while_the_operation_is_in_flight(two_ranks, tmp_path):
    def work():
        with profiling() as found:
            hvd.barrier()
            if hvd.rank() == 1:
                stuck.asleep(tmp_path / "go")
            handle = hvd.allreduce_async(torch.ones(5))
            with torch.profiler.record_function("meanwhile"):
                time.sleep(0.05)
            (tmp_path / "go").touch()
            while not hvd.poll(handle):
                time.sleep(0.01)
            time.sleep(1)
            with torch.profiler.record_function("much later"):
                hvd.synchronize(handle)
        found.export_chrome_trace(str(tmp_path / f"{hvd.rank()}.json"))
        events = {each.name: each for each in found.events()}
        ranges = [events[x].time_range for x in ("perseus:allreduce (20 bytes)", "meanwhile")]
        assert ranges[0].end < events["much later"].time_range.start
        assert events["meanwhile"].cpu_parent is None
        return [(each.start, each.end) for each in ranges]

    (begin, end), (inner_begin, inner_end) = two_ranks.run(work)[0]
    assert begin <= inner_begin and inner_end <= end
    exported = json.loads((tmp_path / "0.json").read_text())
    exported = exported if isinstance(exported, list) else exported["traceEvents"]  # with Kineto
    (event,) = (each for each in exported if each.get("name") == "perseus:allreduce (20 bytes)")
    assert event["dur"] >= 50_000


def test_an_operation_may_outlast_the_profiler_or_fail(two_ranks, tmp_path):
    def work():
        if hvd.rank() == 1:
            stuck.asleep(tmp_path / "go")
        with profiling() as first:
            handle = hvd.allreduce_async(torch.ones(5), op=hvd.Sum)
        (tmp_path / "go").touch()
        with profiling() as second:
            assert hvd.synchronize(handle).tolist() == [2] * 5
            with pytest.raises(MismatchError):
                hvd.allreduce(torch.ones(1, 1 + hvd.rank()).sum(1, keepdim=bool(hvd.rank())))
        assert names(first) == ["perseus:allreduce (20 bytes)"]
        assert names(second) == ["perseus:allreduce (4 bytes)"]
        assert all(0 <= x.time_range.elapsed_us() < 60e6 for x in (*ours(first), *ours(second)))

    two_ranks.run(work)


def test_what_a_signals_handler_raises_as_a_range_ends_is_not_lost(two_ranks):
    def work():
        with profiling() as found:
            with (
                mock.patch.object(ranges, "_end", side_effect=SystemExit),
                pytest.raises(SystemExit),
            ):
                hvd.barrier()
            hvd.barrier()
        return names(found)

    assert two_ranks.run(work) == [["perseus:barrier (0 bytes)"] * 2] * 2


def test_only_the_active_steps_of_a_schedule_reach_python(two_ranks):
    def work():
        cycles = []
        plan = schedule(wait=1, warmup=1, active=2, repeat=2)
        with mock.patch.object(profiler, "open_range", wraps=profiler.open_range) as opened:
            with profiling(schedule=plan, on_trace_ready=lambda p: cycles.append(names(p))) as run:
                for step in range(10):
                    hvd.allreduce(torch.ones(step, dtype=torch.uint8), op=hvd.Sum)
                    run.step()
            hvd.allreduce(torch.ones(1))
        return cycles, opened.call_count

    expected = [[f"perseus:allreduce ({n} bytes)" for n in steps] for steps in ((2, 3), (6, 7))]
    assert two_ranks.run(work) == [(expected, 4)] * 2
