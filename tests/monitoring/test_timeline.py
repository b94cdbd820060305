"""The files are in the Trace Event Format, which Perfetto and chrome://tracing open."""

import collections
import json

import pytest
import torch

import perseus.torch.horovod as hvd
from support.jobs import CONFORMANCE, TWO_RANKS
from support.processes import wait_until
from support.training import OneOfTheRanks, network, sgd, train

AWKWARD_NAME = 'a "quoted"\\ name,\nwith \N{SNOWMAN}'


def spans_by_track(path):
    events = json.loads(path.read_text())
    tracks = {each["tid"]: each["args"]["name"] for each in events if each["name"] == "thread_name"}
    spans = collections.defaultdict(list)
    for each in events:
        if each["ph"] == "X":
            spans[tracks[each["tid"]]].append(each)
    return spans


def tensors_in(path):
    spans = spans_by_track(path).values()
    return sorted(name for track in spans for each in track for name in each["args"]["tensors"])


def reduce(name):
    hvd.allreduce(torch.ones(1), name=name)


@pytest.mark.parametrize(
    ("kind", "prefix"),
    [("2 ranks", "lane"), ("TCP, two levels", "lane"), ("GPU, NCCL, 2 ranks", "GPU lane")],
)
def test_each_lane_has_a_track(pools, tmp_path, kind, prefix):
    path, names = tmp_path / "timeline.json", [*"abcdefg", AWKWARD_NAME]

    def work():
        reduce("before")
        hvd.start_timeline(path)
        for name in names:
            reduce(name)
        hvd.barrier()
        hvd.stop_timeline()
        reduce("after")

    shape, variables = CONFORMANCE[kind]
    pools[shape].configure(**variables, PERSEUS_ALLREDUCE_STREAMS="4").run(work)
    assert tensors_in(path) == sorted(f"allreduce.{name}" for name in names)
    spans = spans_by_track(path)
    assert sorted(spans) == [f"{prefix} {lane}" for lane in range(4)]
    for track in spans.values():
        assert {each["name"] for each in track} == {"ALLREDUCE"}
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in zip(track, track[1:]))
    assert "CYCLE_START" not in path.read_text()


def test_the_variable_records_a_whole_job_and_the_file_is_whole_meanwhile(pools, tmp_path):
    path = tmp_path / "timeline.json"

    def work():
        model = network()
        train(OneOfTheRanks(), model, hvd.DistributedOptimizer(sgd(model)))
        reduce("late")

    job = pools[TWO_RANKS].configure(HOROVOD_TIMELINE=str(path), HOROVOD_TIMELINE_MARK_CYCLES="1")
    job.run(work)
    assert wait_until(lambda: path.read_text().count("allreduce.late") == 3, 30)
    events = json.loads(path.read_text())
    begin, end = (each for each in events if each.get("args", {}).get("tensor") == "allreduce.late")
    assert begin["name"] == "NEGOTIATE_ALLREDUCE" and end["ts"] > begin["ts"]
    assert {"CYCLE_START", "ALLREDUCE"} <= {each["name"] for each in events}


def test_a_second_start_switches_files_unless_it_fails(pools, tmp_path):
    def work():
        for name in "ab":
            hvd.start_timeline(str(tmp_path / name))
            if hvd.rank() == 0:
                with pytest.raises(FileNotFoundError):
                    hvd.start_timeline(tmp_path / "no/such/file")
            reduce(name)
        hvd.stop_timeline()

    pools[TWO_RANKS].configure().run(work)
    assert [tensors_in(tmp_path / name) for name in "ab"] == [["allreduce.a"], ["allreduce.b"]]
