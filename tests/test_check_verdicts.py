"""How `perseus check` schedules and judges links, on seeded networks that are only numbers."""

import collections
import itertools
import random
import re

import pytest

from perseus.check import links, slow_links, survey
from perseus.check.slow_links import Metric

SIZES = [2, 3, 4, 5, 8, 16, 17, 64, 128]
USUAL = {Metric.BANDWIDTH: 10e9, Metric.ROUND_TRIP: 100e-6}
each_metric = pytest.mark.parametrize("metric", Metric)


class Network:
    """`slowdown(link, at_once)` is how many times slower than usual a measurement comes out."""

    def __init__(self, seed, slowdown=lambda link, at_once: 1):
        self.random, self.slowdown, self.calls = random.Random(seed), slowdown, 0

    def __call__(self, metric, at_once):
        hosts = [host for link in at_once for host in link]
        assert len(hosts) == len(set(hosts))
        self.calls += 1
        power = -1 if metric is Metric.BANDWIDTH else 1
        factors = {x: self.slowdown(x, at_once) * self.random.uniform(1, 1.6) for x in at_once}
        return {link: USUAL[metric] * factor**power for link, factor in factors.items()}


def named(result):
    return sorted((each.host, *sorted(each.links)) for each in result.slow)


@pytest.mark.parametrize("hosts", range(2, 130))
def test_rounds_are_few_and_fair(hosts):
    rounds = survey.rounds(hosts)
    pairs = list(itertools.chain(*rounds))
    assert len(rounds) <= survey.MOST_ROUNDS and len(pairs) == len(set(pairs))
    assert all(len(set(itertools.chain(*each))) == 2 * len(each) >= hosts - 1 for each in rounds)
    if hosts <= 16:
        assert sorted(pairs) == list(itertools.combinations(range(hosts), 2))
    else:
        partners = collections.Counter(itertools.chain(*pairs))
        assert min(partners[host] for host in range(hosts)) >= 14


@each_metric
@pytest.mark.parametrize("hosts", SIZES)
def test_an_even_network_needs_no_second_look(metric, hosts):
    for seed in range(5):
        network = Network(seed)
        result = survey.run(metric, hosts, network)
        assert not result.slow and not result.untried
        assert network.calls <= 2 * survey.MOST_ROUNDS


@each_metric
@pytest.mark.parametrize("hosts", SIZES[1:])
def test_one_slow_link_is_named_alone(metric, hosts):
    for seed in range(5):
        dice = random.Random(seed)
        slow = dice.choice(dice.choice(survey.rounds(hosts)))
        slow = slow[::-1] if metric is Metric.BANDWIDTH and seed % 2 else slow
        network = Network(seed, lambda link, _, slow=slow: 20 if link == slow else 1)
        assert named(survey.run(metric, hosts, network)) == [(None, slow)]


@each_metric
@pytest.mark.parametrize(("hosts", "count"), [(3, 1), (4, 1), (4, 2), (17, 3), (128, 5)])
def test_slow_hosts_are_named_in_place_of_their_links(metric, hosts, count):
    for seed in range(5):
        slow = set(random.Random(seed).sample(range(hosts), count))
        network = Network(seed, lambda link, _, slow=slow: 20 if slow & set(link) else 1)
        result = survey.run(metric, hosts, network)
        assert sorted(each.host for each in result.slow) == sorted([*slow] * len(metric.ends()))
        assert not result.untried and not metric.is_slow(result.usual, USUAL[metric])


@each_metric
@pytest.mark.parametrize("hosts", [4, 8, 64])
def test_links_that_only_crowd_each_other_are_not_named(metric, hosts):
    def slowdown(link, at_once):
        return 20 if len(at_once) > 1 and 1 in link else 1

    assert not survey.run(metric, hosts, Network(0, slowdown)).slow


@each_metric
def test_a_load_that_comes_late_and_stays_is_no_slow_link(metric):
    network = Network(0, lambda *_: 20 if network.calls > 2 else 1)
    result = survey.run(metric, 3, network)
    assert slow_links.suspects(metric, result.figures) and not result.slow


def test_links_that_are_faster_alone_make_no_new_suspects():
    def slowdown(link, at_once):
        return 1 if len(at_once) == 1 else 10 if link[0] == 0 else 3

    result = survey.run(Metric.BANDWIDTH, 8, Network(0, slowdown))
    assert not result.slow and not result.untried


def test_one_bad_moment_of_the_usual_link_clears_no_suspect():
    network = Network(0, lambda link, _: 20 if link == (0, 1) or network.calls == 4 else 1)
    assert named(survey.run(Metric.BANDWIDTH, 2, network)) == [(None, (0, 1))]


def test_a_round_trip_must_be_longer_by_a_margin_too():
    assert not Metric.ROUND_TRIP.is_slow(400e-6, 20e-6)
    assert not Metric.ROUND_TRIP.is_slow(50e-3, 40e-3)
    assert Metric.ROUND_TRIP.is_slow(600e-6, 20e-6)


def report(hosts, slowdown):
    network = Network(0, slowdown)
    found = list(links.findings([f"h{index}" for index in range(hosts)], network))
    return found, [each.text for each in found if each.is_problem], network.calls


def test_two_hosts_have_only_their_directions_to_compare():
    assert not report(2, lambda *_: 100)[1]
    [text] = report(2, lambda link, _: 100 if link == (1, 0) else 1)[1]
    assert re.fullmatch(
        r"the bandwidth from h1 to h0 is \S+ Mbit/s, where \S+ Gbit/s is usual", text
    )


def test_a_host_that_only_receives_slowly():
    [text] = report(5, lambda link, _: 4 if link[1] == 2 else 1)[1]
    assert text.startswith("the bandwidth from 4 other hosts to h2 is ")


def test_a_large_job_with_many_slow_links_gets_a_short_check_and_report():
    found, problems, calls = report(128, lambda link, _: 50 if (link[0] ^ link[1]) & 64 else 1)
    assert len(problems) == 2 * survey.MOST_TRIALS and len(found) < 32 and calls < 200
    assert found[0].text == "960 of 8128" and "more links seemed slow" in found[-1].text


@pytest.mark.parametrize(
    ("metric", "figure", "text"),
    [
        (Metric.BANDWIDTH, 999.7e6, "1 Gbit/s"),
        (Metric.BANDWIDTH, 9.561e6, "9.56 Mbit/s"),
        (Metric.BANDWIDTH, 400e9, "400 Gbit/s"),
        (Metric.ROUND_TRIP, 81.26e-6, "81.3 µs"),
        (Metric.ROUND_TRIP, 0.0009999, "1 ms"),
    ],
)
def test_units(metric, figure, text):
    assert links.in_units(metric, figure) == text
