"""The automatic choice of bucket size, lanes and pieces. The clock is the tests' own."""

import re
from unittest import mock

import pytest
import torch

import perseus.torch.horovod as hvd
from perseus.torch.reducer.config import Choice
from perseus.torch.reducer.rounds import Rounds
from perseus.torch.reducer.tuning import Tuner
from support import gpu
from support.feed import Feed, assert_all_close, gradients_at
from support.jobs import TCP_HOSTS, TWO_RANKS

SHAPES = [(2**16,)] * 16  # four buckets, by default
QUICK = 1e-3  # seconds, for those 4 MiB: the link is not what a step waits for


def train_with_times(seconds_for, steps=45, gain_of_short_pieces=0):
    """Returns the (buckets, lanes) that were used, in order."""
    after_round, time_round, used = Rounds.after_round, Tuner.after_round, []
    gains = []

    def noting(rounds):
        options = rounds.buckets[0].algorithm.options
        used.append((len(rounds.buckets), options.lanes))
        gains.append(gain_of_short_pieces * options.has_short_pieces)
        after_round(rounds)

    def with_made_up_time(tuner, _):
        # Only the last rank does not wait for others, and the others' clocks say the opposite.
        own = seconds_for(*used[-1]) * (1 - gains[-1])
        return time_round(tuner, own if hvd.rank() == hvd.size() - 1 else 100 - own)

    feed, gradients = Feed(SHAPES), gradients_at(0, SHAPES)
    timing = mock.patch.object(Tuner, "after_round", with_made_up_time)
    with timing, mock.patch.object(Rounds, "after_round", noting):
        for _ in range(steps):
            feed.optimizer.zero_grad()
            feed.loss(gradients).backward()
            feed.optimizer.step()
    assert_all_close(feed.applied, [steps * each.mean(0) for each in gradients], 1e-3)
    return used


def tune(job, seconds_for, **options):
    results = []
    printed = job.printed_by(
        lambda: results.extend(job.run(train_with_times, seconds_for, **options))
    )
    assert all(used == results[0] for used in results)
    return results[0], re.findall(r"tuned in \d+ rounds: (.*)", printed)


def best_at_16_buckets_2_lanes(buckets, lanes):
    return QUICK * (1.4 - 0.2 * (buckets == 16) - 0.1 * (lanes == 2))


@pytest.mark.parametrize(
    ("shape", "variables", "choice", "line"),
    [
        (TCP_HOSTS, {}, (16, 2), "16 buckets for 4.0 MiB, 2 lanes"),
        (TWO_RANKS, gpu.variables(hosts=[0, 1]), (16, 2), "16 buckets for 4.0 MiB, 2 lanes"),
    ],
    ids=["hosts", "GPU"],
)
def test_all_ranks_take_the_quickest_and_rank_0_says_so(pools, shape, variables, choice, line):
    job = pools[shape].configure(PERSEUS_ALLREDUCE_DTYPE="1", **variables)
    used, lines = tune(job, best_at_16_buckets_2_lanes)
    assert (used[-1], lines) == (choice, [line])


def test_noise_does_not_displace_the_default_and_the_hopeless_get_one_try(pools):
    job = pools[TWO_RANKS].configure()
    used, _ = tune(job, lambda buckets, lanes: 9 if buckets == 1 else 1 - 0.01 * (lanes == 1))
    assert used[-1] == (4, None) and used.count((1, None)) == 1


@pytest.mark.parametrize(("usual", "are_chosen"), [(1, True), (QUICK, False)], ids=["slow", "fast"])
def test_short_pieces_are_tried_only_on_a_slow_link(pools, usual, are_chosen):
    job = pools[TCP_HOSTS].configure(PERSEUS_ALLREDUCE_DTYPE="1")
    _, [line] = tune(job, lambda *_: usual, steps=38, gain_of_short_pieces=0.02)
    assert line.endswith("lanes, short pieces" if are_chosen else "lanes")


@pytest.mark.parametrize(
    ("variables", "varying"),
    [
        ({"PERSEUS_ALLREDUCE_FUSION": "8"}, "lanes"),
        ({"HOROVOD_FUSION_THRESHOLD": "600000"}, "lanes"),
        ({"PERSEUS_ALLREDUCE_STREAMS": "4"}, "buckets"),
        ({"PERSEUS_ALLREDUCE_DISABLE_STREAM_TUNING": "1"}, "buckets"),
        (
            {"PERSEUS_ALLREDUCE_STREAMS": "6", "PERSEUS_ALLREDUCE_DISABLE_STREAM_TUNING": "0"},
            "buckets lanes",
        ),
        ({"HOROVOD_AUTOTUNE": "0"}, ""),
    ],
)
def test_a_variable_pins_its_value(pools, variables, varying):
    job = pools[TCP_HOSTS].configure(PERSEUS_ALLREDUCE_DTYPE="1", **variables)
    used, _ = tune(job, lambda *_: QUICK, steps=9)
    columns = zip(("buckets", "lanes", "mode"), zip(*used))
    assert [name for name, tried in columns if len(set(tried)) > 1] == varying.split()


def test_one_rank_that_asks_for_determinism_turns_it_off(pools):
    def train():
        torch.use_deterministic_algorithms(hvd.rank() == 1)
        try:
            return set(train_with_times(lambda *_: QUICK, 6))
        finally:
            torch.use_deterministic_algorithms(False)

    assert pools[TWO_RANKS].configure().run(train) == [{(4, None)}] * 2


@pytest.mark.parametrize("shape", [TWO_RANKS, TCP_HOSTS], ids=["one host", "hosts"])
def test_a_join_in_the_middle_of_it(pools, shape):
    def train():
        feed = Feed(SHAPES)
        feed.train(range(9 if hvd.rank() == 1 else 3 + hvd.rank()))
        hvd.join()
        assert_all_close(feed.train([0])[0], [each.mean(0) for each in gradients_at(0, SHAPES)])

    pools[shape].configure(PERSEUS_ALLREDUCE_DTYPE="1").run(train)


def test_a_new_job_does_not_inherit_the_choice(pools):
    def train():
        feed = Feed([(4,)])
        feed.train([0])
        step = feed.optimizer._wrapping.reducer.step
        step.choice = Choice(lanes=2)
        hvd.shutdown()
        hvd.init()
        feed.train([0])
        assert step.choice != Choice(lanes=2)

    pools[TWO_RANKS].configure().run(train)
