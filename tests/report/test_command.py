"""What `perseus report` takes, writes and refuses."""

import copy
import json
import os
import random
import subprocess
import sys

import pytest

from perseus import cli
from perseus.report.trace import MOST_BYTES
from support.traces import MadeUp, Page, report, timeline, write

EVENTS = timeline([MadeUp()] * 12)
WHOLE = json.dumps(EVENTS)
HOSTILE = "</style></title></svg><script>alert(1)</script><img src=x onerror=a()>\"'&amp;<!--"

EPOCH = {"start_time_since_epoch_in_micros": 1}
EARLIER_RELEASE = [
    {"name": "process_name", "ph": "M", "pid": 1, "args": {"name": "rank 0 on alpha", **EPOCH}},
    {"name": "thread_name", "ph": "M", "pid": 1, "tid": 2, "args": {"name": "lane 0"}},
    {"name": "ALLREDUCE", "ph": "X", "pid": 1, "tid": 2, "ts": 5.0, "dur": 7000.0,
     "args": {"tensors": ["allreduce.loss"]}},
]  # fmt: skip
OF_HOROVOD = [{"name": "process_name", "ph": "M", "pid": 0, "args": EPOCH}]
OF_TORCH = {"traceEvents": [{"ph": "X", "name": "aten::mm", "pid": 7, "ts": 1, "dur": 2}]}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.json"


def refusal(capsys, *arguments):
    assert cli.main(["report", *map(str, arguments)]) == 1
    printed = capsys.readouterr()
    assert not printed.out and printed.err.count("\n") == 1
    return printed.err


def test_it_needs_neither_torch_nor_the_core(path):
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'numpy', 'perseus._core']));"
        "from perseus import cli; sys.exit(cli.main())"
    )
    command = [sys.executable, "-c", script, "report", write(path, EVENTS)]
    lines = subprocess.check_output(command, text=True, timeout=60).splitlines()
    assert lines[0].startswith("A typical step takes 155 ms")
    assert "PERSEUS_WIRE_BITS=8: about 93.0 ms a step, 1.67x as fast." in lines
    assert lines[-1] == f"Wrote {path.with_suffix('.html')}"


def test_the_timeline_is_never_overwritten(tmp_path, capsys):
    path = write(tmp_path / "trace.html", EVENTS)
    os.link(path, tmp_path / "hard")
    (tmp_path / "soft").symlink_to(path)
    for name in ("trace.html", "hard", "soft"):
        assert "the timeline itself" in refusal(capsys, path, "-o", tmp_path / name)
    assert "cannot write" in refusal(capsys, path, "-o", tmp_path / "no/folder")
    assert cli.main(["report", str(path)]) == 0
    assert Page(tmp_path / "trace.html.html").step == 155
    assert json.loads(path.read_text()) == json.loads(WHOLE)


def test_names_stay_text(tmp_path, capsys):
    def page_with(name, file):
        args = (("wire", name),)
        job = MadeUp((name, "b"), late=((0, 50),), name=name, parameters=[name], site=name)
        events = timeline([job.but(args=args)] * 12, **{name: name})
        events[0]["args"]["job"]["version"] = name
        return report(write(tmp_path / file, events))

    plain = page_with("NAME", "a.json")
    page = page_with(HOSTILE + "\x1b[2J\u202e\ud800", "<img src=x>.json")
    assert page.elements == plain.elements
    assert page.text.count(HOSTILE + r"\x1b[2J\u202e\ud800") == plain.text.count("NAME") > 8
    assert page.text.count("<img src=x>.json") == 2
    assert "\x1b" not in capsys.readouterr().out


def test_the_page_asks_for_nothing(path):
    page = report(write(path, EVENTS))
    assert not {"script", "link", "img", "iframe", "object"} & {tag for tag, _ in page.elements}
    assert not any({"src", "href"} & set(attributes) for _, attributes in page.elements)
    assert "url(" not in page.text and "@import" not in page.text


def test_many_ranks_and_parameters_are_folded(path):
    names = [f"layer{each}.weight" for each in range(400)]
    hosts = [f"host{rank // 8}" for rank in range(1024)]
    page = report(write(path, timeline([MadeUp(hosts, late=((777, 50),), parameters=names)] * 3)))
    assert len(page.rows("ranks")) == 16 and page.rows("ranks")[0]["Rank"] == "777 slow"
    assert len(page.rows("all")) == 1024
    assert "400 parameters" in page.text and names[-1] in page.text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "it is empty"),
        ("step,loss\n1,2\n", "it is not JSON"),
        ("\x1f\x8b\xff", "it is not JSON"),
        ("[" * 100_000, "it is not JSON"),
        (WHOLE[:5000], "it is cut short"),
        *((each, "not a timeline of Perseus") for each in ("[]", "{}", "7", "null", "[{}]")),
        (json.dumps(OF_TORCH), "not a timeline of Perseus"),
        (json.dumps(OF_HOROVOD)[:-1] + ",", "not a timeline of Perseus"),
        (WHOLE.replace('"bytes": 1280000', '"bytes": "many"'), "its 'bytes' is 'many'"),
        (WHOLE.replace('"dur": 65000.0', '"dur": NaN'), "event 5 is damaged: its 'dur' is nan"),
    ],
    ids=lambda each: ascii(each[:20]),
)
def test_bad_input(path, capsys, content, cause):
    path.write_text(content, "latin-1")
    assert cause in refusal(capsys, path)
    assert not path.with_suffix(".html").exists()


def test_what_cannot_be_read(path, capsys):
    assert "No such file" in refusal(capsys, path)
    assert "Is a directory" in refusal(capsys, path.parent)
    path.touch()
    os.truncate(path, MOST_BYTES + 1)
    assert "over 1 GiB" in refusal(capsys, path)


@pytest.mark.parametrize("seed", range(4))
def test_damage_gives_a_page_or_one_line(path, capsys, seed):
    draw, codes = random.Random(seed), set()
    values = None, True, -1, 0, 0.5, 3, 10**17, 10**400, "", "x", "X", [], [1], {}
    whole = timeline([MadeUp()] * 4, PERSEUS_ALLREDUCE_FUSION=1, PERSEUS_LOCAL_STEPS=0)
    for _ in range(60):
        events = copy.deepcopy([x for x in whole if x["ph"] == "M" or draw.random() > seed / 4])
        place = draw.choice(events)
        while isinstance(place[(key := draw.choice(list(place)))], dict) and place[key]:
            place = place[key]
        place[key] = draw.choice(values)
        codes.add(code := cli.main(["report", str(write(path, events))]))
        assert capsys.readouterr().err.count("\n") == code
    assert codes == {0, 1}


def test_json_that_was_laid_out_anew(path):
    path.write_text(json.dumps(EVENTS, indent=2, sort_keys=True), "utf-8-sig")
    assert report(path).step == 155


def test_a_timeline_of_the_earlier_release(path):
    page = report(write(path, EARLIER_RELEASE))
    assert "earlier release" in page.text and "PERSEUS_TIMELINE" in page.text
    assert [(row["Name"], row["Time"]) for row in page.rows("others")] == [
        ("loss allreduce", "7.00 ms")
    ]


@pytest.mark.parametrize("kept", [len(EVENTS), 2])
def test_a_job_with_no_steps(path, kept):
    page = report(write(path, [each for each in EVENTS[:kept] if each["name"] != "step"]))
    assert "fewer than two steps" in page.text and not page.estimates
    assert [row["Count"] for row in page.rows("buckets")] == ["12", "12"] * (kept > 2)


def test_a_job_whose_collectives_go_elsewhere(path):
    page = report(
        write(path, [each for each in EVENTS if each["name"] not in ("ALLREDUCE", "wait")])
    )
    assert page.step == 155 and "no collective of these steps goes through Perseus" in page.text


def test_ranks_whose_last_events_are_lost(path):
    ends = {1: 1e9, 2: 1e6, 3: 0, 4: 1e9}
    events = timeline([MadeUp(tuple("abcd"))] * 12)
    page = report(write(path, [each for each in events if each.get("ts", -1) < ends[each["pid"]]]))
    assert page.step == 155 and "Left out, for lack of typical steps: rank" in page.text
    assert {"0", "3"} <= {row["Rank"] for row in page.rows("ranks")} <= {"0", "1", "3"}
