"""The `*_built` and `*_enabled` queries, and the helpers of `horovod.common.util`."""

import os
import types

import pytest

import perseus.torch.horovod as hvd
from perseus.runtime import current
from perseus.torch.horovod import util
from perseus.transport.placement import Placement
from support import launchers, warm
from support.jobs import MPI_RANKS, TWO_RANKS
from support.processes import Processes

ALONE = """
import sys, pytest, torch
import perseus.torch.horovod as hvd

assert (hvd.mpi_built(), hvd.gloo_built()) == (True, True)
assert "mpi4py" not in sys.modules
assert (hvd.mpi_enabled(), hvd.gloo_enabled()) == (False, False)
pytest.raises(ValueError, hvd.mpi_threads_supported)
pytest.raises(ValueError, hvd.is_homogeneous)
hvd.init()
assert (hvd.mpi_enabled(), hvd.gloo_enabled()) == (False, True)
assert hvd.mpi_threads_supported() is True
"""


def test_a_lone_process_before_and_after_init():
    launchers.require_mpirun()
    Processes([[warm.python(), "-c", ALONE]]).succeed()


def test_under_mpirun(pools):
    def ask():
        return hvd.mpi_enabled(), hvd.gloo_enabled(), hvd.mpi_threads_supported()

    assert set(pools[MPI_RANKS].configure().run(ask)) == {(True, False, True)}


def test_under_perseusrun(pools):
    def ask():
        with pytest.raises(ValueError, match="MPI is not enabled"):
            hvd.mpi_threads_supported()
        return hvd.mpi_enabled(), hvd.gloo_enabled()

    assert set(pools[TWO_RANKS].configure().run(ask)) == {(False, True)}


@pytest.mark.parametrize(("leaders", "expected"), [((0, 1, 0, 1), True), ((0, 0, 0, 3), False)])
def test_is_homogeneous(monkeypatch, leaders, expected):
    monkeypatch.setattr(current, "_job", types.SimpleNamespace(placement=Placement(0, leaders)))
    assert hvd.is_homogeneous() is expected


def test_split_list():
    assert util.split_list(list(range(8)), 3) == [[0, 1, 2], [3, 4, 5], [6, 7]]
    assert util.split_list([1], 3) == [[1], [], []]


def test_powers_of_two():
    assert list(filter(util.num_rank_is_power_2, range(-4, 13))) == [1, 2, 4, 8]


def test_env_restores_after_an_error(monkeypatch):
    monkeypatch.setenv("TEST_OLD", "old")
    before = dict(os.environ)
    with pytest.raises(ZeroDivisionError), util.env(TEST_OLD="a", TEST_NEW="b", PATH=None):
        assert os.environ == {**before, "TEST_OLD": "a", "TEST_NEW": "b"}
        raise ZeroDivisionError
    assert os.environ == before


def test_the_order_of_versions():
    for version in ("2.9", "2.9.0+cpu", "2.9.0.post1", "2.9.1rc1", "2.10.0"):
        assert util.is_version_greater_equal_than(version, "2.9.0"), version
    for version in ("2.8.11", "2.9.0a0+git", "2.9.0.dev1", "2.9.0rc1"):
        assert not util.is_version_greater_equal_than(version, "2.9.0"), version
    for pair in ((2, "2.9.0"), ("2.9.0", "2.9"), ("new", "2.9.0")):
        with pytest.raises(ValueError, match="string such as"):
            util.is_version_greater_equal_than(*pair)
