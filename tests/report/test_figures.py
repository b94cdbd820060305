"""The report's arithmetic, on timelines whose answers are known."""

import random

import pytest

from perseus.report import intervals
from perseus.report.trace import Interval
from support.traces import MadeUp, ms, report, timeline, write

# Its buckets are ready at 20 and 30 ms, and each takes the link for 65 ms.
JOB = MadeUp()
EIGHT_BITS = "PERSEUS_WIRE_BITS=8"
PARTS = "Before backward", "Backward", "After backward", "Exposed", "Waiting"


@pytest.fixture
def page_of(tmp_path):
    def make(steps, **settings):
        steps = [steps] * 12 if isinstance(steps, MadeUp) else steps
        return report(write(tmp_path / "trace.json", timeline(steps, **settings)))

    return make


def near(value):
    """The page has three digits."""
    return pytest.approx(value, rel=0.006)


def test_the_parts_of_a_step(page_of):
    page = page_of(JOB.but(late=((1, 40),)))
    parts = [[ms(row[each]) for each in PARTS] for row in page.rows("ranks")]
    assert page.step == 195
    assert parts == [[10, 20, 5, 130, 30], [50, 20, 5, 120, 0]]
    assert [row["Rank"] for row in page.rows("ranks")] == ["0", "1 slow"]
    assert "The slowest is rank 1 on beta" in page.text and "most before backward" in page.text
    assert page.estimates["Speed up rank 1"] == 155
    assert page.rows("sites") == [{"Call": "train.py:7", "Time": "160 ms"}]


@pytest.mark.parametrize("hosts", ["ab", "aabb"])
def test_the_bandwidth_of_each_bucket(page_of, hosts):
    page = page_of(JOB.but(hosts=tuple(hosts), buckets=((10, 1_280_000), (10, 128_000))))
    columns = "Size", "Sent", "Time", "Bandwidth", "On the link"
    assert [[row[each] for each in columns] for row in page.rows("buckets")] == [
        ["1.28 MB", "650 kB", "65.0 ms", "19.7 MB/s", "80.0 Mbit/s"],
        ["128 kB", "65.0 kB", "6.50 ms", "19.7 MB/s", "80.0 Mbit/s"],
    ]


def test_lanes_that_share_a_link_count_its_time_once(page_of):
    page = page_of(JOB.but(overlaps=True))
    assert [ms(row["Time"]) for row in page.rows("buckets")] == [65, 120]
    assert "sends 1.30 MB a step, at 80.0 Mbit/s. The link is busy for 130 ms" in page.text


def test_the_estimates(page_of):
    assert page_of(JOB).estimates == {
        EIGHT_BITS: 20 + 2 * 34 + 5,
        "PERSEUS_WIRE_BITS=4": 20 + 2 * 18 + 5,
        "PERSEUS_ACCUMULATE_N_STEPS=2": (155 + 35) / 2,
        "PERSEUS_LOCAL_STEPS=50": 35,
    }


@pytest.mark.parametrize("seed", range(40))
def test_an_estimate_is_the_step_of_the_same_job_in_fewer_bits(page_of, seed):
    draw = random.Random(seed)
    hosts = draw.choice(["ab", "aabb", "abc", "aab"])
    job = MadeUp(
        hosts=tuple(hosts),
        forward=draw.uniform(1, 50),
        buckets=[(draw.uniform(1, 60), 128 * draw.randint(200, 9000)) for _ in range(seed % 7 + 1)],
        bits=draw.choice([32, 16]),
        bytes_per_ms=draw.choice([2e3, 1e4, 4e4]),
        late=((draw.randrange(len(hosts)), draw.choice([0, 30, 200])),),
    )
    page = page_of(job)
    assert page.step == near(job.step)
    assert all(sum(ms(row[x]) for x in PARTS) == near(job.step) for row in page.rows("ranks"))
    for bits in (16, 8):
        right, change = job.but(bits=bits).step, f"PERSEUS_WIRE_BITS={bits}"
        assert page.estimates.get(change) == (near(right) if right < 0.95 * job.step else None)


@pytest.mark.parametrize("seed", range(20))
def test_shares_add_up_to_the_union(seed):
    draw = random.Random(seed)
    begins = [draw.randrange(100) for _ in range(30)]
    spans = [Interval(each, each + draw.choice([0, 1, 3, 20])) for each in begins]
    shares = intervals.shares(spans, [draw.choice([0, 100, 10**7]) for _ in spans])
    union = len({moment for each in spans for moment in range(each.begin, each.end)})
    assert sum(shares) == pytest.approx(union)
    assert intervals.Cover(spans).within(Interval(0, 200)) == union
    assert all(0 <= x <= intervals.length(span) + 1e-6 for x, span in zip(shares, spans))


def test_time_that_is_not_on_the_network_does_not_shrink(page_of):
    page = page_of(JOB.but(args=(("network_us", 32_500),)))
    assert page.estimates[EIGHT_BITS] == 20 + 65 + 34 + 5


def test_a_straggler_gains_only_what_the_link_allows(tmp_path):
    """Rank 1 is slow in backward, which the link's 130 ms hide in part."""
    slow = JOB.but(buckets=((60, 1_280_000), (60, 1_280_000)))
    events = timeline([slow] * 12)
    for each in events:
        if (each["pid"], each["name"], each["ph"]) == (1, "wait", "B"):
            each["ts"] -= 100_000
    page = report(write(tmp_path / "trace.json", events))
    assert page.step == 205 and page.estimates["Speed up rank 1"] == 10 + 130 + 5


def test_latency_does_not_shrink(page_of):
    page = page_of(JOB.but(buckets=((10, 1280), (10, 1280)), bytes_per_ms=10))
    assert list(page.estimates) == ["PERSEUS_ACCUMULATE_N_STEPS=2", "PERSEUS_LOCAL_STEPS=50"]


def test_start_up_tuning_and_checkpoints_are_not_typical(page_of):
    trial = JOB.but(bytes_per_ms=5000)
    turn = trial.but(args=(("tensors", ["allreduce.optimizer 1.tuning"]),))
    steps = [JOB.but(forward=3000), *[trial] * 20, turn, *[JOB] * 6, JOB.but(update=900), JOB]
    page = page_of(steps)
    assert page.step == 155 and "Tuning may not" not in page.text
    assert "Tuning may not have ended" in page_of(steps[:24]).text


def test_only_the_usual_buckets_are_listed(page_of):
    other = JOB.but(buckets=((20, 2_300_000),))
    assert len(page_of([JOB, JOB, other] * 6).rows("buckets")) == 2


def test_with_accumulation_a_step_is_the_mean_of_a_cycle(page_of):
    held = JOB.but(buckets=((20, 0),))
    page = page_of([held, held, held, JOB] * 6, PERSEUS_ACCUMULATE_N_STEPS=4)
    assert page.step == (3 * 35 + 155) / 4
    assert page.estimates[EIGHT_BITS] == (3 * 35 + 93) / 4
    assert not [each for each in page.estimates if "STEPS" in each]


@pytest.mark.parametrize(
    "steps",
    [JOB, JOB.but(late=((1, 3),)), [JOB.but(late=((each % 2, 50),)) for each in range(13)]],
    ids=["even", "nearly even", "late in turns"],
)
def test_even_ranks_are_not_called_slow(page_of, steps):
    page = page_of(steps)
    assert "No rank steadily holds up" in page.text
    assert [row["Rank"] for row in page.rows("ranks")] == ["0", "1"]


def test_most_ranks_may_be_slow(page_of):
    page = page_of(JOB.but(hosts=tuple("abbb"), late=((1, 40), (2, 50), (3, 40))))
    assert "The slowest is rank 2 on b" in page.text and "Also slow: ranks 1, 3." in page.text


@pytest.mark.parametrize(
    ("job", "reason"),
    [
        (JOB.but(hosts=("a", "a")), "nothing crosses a network"),
        (JOB.but(buckets=((900, 1_280_000), (900, 128_000))), "bound by compute"),
        (JOB.but(args=(("role", "collective"),), bits=32), "cannot shrink"),
    ],
)
def test_no_setting_would_help(page_of, job, reason):
    page = page_of(job)
    assert not page.estimates and "No setting would" in page.text and reason in page.text


@pytest.mark.parametrize(
    ("job", "settings", "expected"),
    [
        (JOB.but(bits=32), {}, "WIRE_BITS=16 WIRE_BITS=8 WIRE_BITS=4 ACCUMULATE LOCAL"),
        (JOB.but(bits=8), {}, "WIRE_BITS=4 ACCUMULATE LOCAL"),
        (JOB.but(bits=4), {"PERSEUS_DOWNSAMPLE_N_ELEMENTS": 2}, "ACCUMULATE"),
        (JOB.but(bits=4), {"PERSEUS_LOCAL_STEPS": 1}, ""),
        (JOB.but(bits=32, args=(("type", "float64"),)), {}, "ACCUMULATE LOCAL"),
        (JOB.but(bits=32, args=(("type", "bfloat16"),)), {}, "BITS=8 BITS=4 ACCUMULATE LOCAL"),
        (JOB.but(args=(("wire", "float16"),)), {}, "Compression.fp16 fp16 ACCUMULATE LOCAL"),
        (JOB.but(bits=4), {"PERSEUS_ALLREDUCE_MODE": "flat"}, "ACCUMULATE LOCAL"),
        (JOB.but(bits=4, hosts="aabb"), {"PERSEUS_ALLREDUCE_MODE": "flat"}, "MODE=1 ACC LOCAL"),
    ],
)
def test_only_what_has_an_effect_is_advised(page_of, job, settings, expected):
    changes = list(page_of(job.but(bytes_per_ms=2000), **settings).estimates)
    assert len(changes) == len(expected.split())
    assert all(part in change for part, change in zip(expected.split(), changes))


def test_a_single_bucket_overlaps_with_nothing(page_of):
    job = JOB.but(buckets=((160, 2_560_000),), parameters=tuple("abcdefghijklmnop"))
    in_eight = job.but(buckets=[(20, 320_000)] * 8)
    change = "PERSEUS_ALLREDUCE_FUSION=8"
    assert page_of(job, PERSEUS_ALLREDUCE_FUSION=1).estimates[change] == near(in_eight.step)
    assert change not in page_of(job).estimates
    assert change not in page_of(job.but(parameters=("a",)), PERSEUS_ALLREDUCE_FUSION=1).estimates


def test_the_pieces_of_an_operation_on_nccl_count_once(tmp_path):
    events = []
    for each in timeline([JOB] * 12):
        if each["ph"] != "X":
            events.append(each)
            continue
        del each["args"]["bytes_sent"], each["args"]["network_us"]
        for piece in range(2):
            args, half = {**each["args"], "piece": piece, "pieces": 2}, each["dur"] / 2
            events.append({**each, "ts": each["ts"] + piece * half, "dur": half, "args": args})
    page = report(write(tmp_path / "trace.json", events))
    rows = [(row["In a step"], row["Bandwidth"]) for row in page.rows("buckets")]
    assert rows == [("1", "19.7 MB/s")] * 2
    assert page.rows("advice")[0]["Estimated step"] == "at best 93.0 ms"
    assert "runs ahead of the GPU" in page.text
