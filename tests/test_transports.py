"""PERSEUS_TRANSPORT chooses how bytes cross between hosts, and never what arrives."""

import ctypes
import hashlib

import numpy as np
import pytest
import torch

import perseus.torch.horovod as hvd
from perseus.errors import SettingsError
from support.jobs import MPI_HOSTS, TCP_HOSTS, TWO_RANKS
from support.pool import environment

NAMES = {"tcp": "TCP", "gloo": "Gloo", "mpi": "MPI", "auto": "MPI"}
ROWS = (5, 3000, 700_005)


def values_of(rank, rows):
    return np.random.default_rng([rank, rows]).standard_normal(rows).astype(np.float32)


def digests_of_inexact_results():
    found = []
    for rows in ROWS:
        exact = sum(values_of(rank, rows).astype(np.float64) for rank in range(hvd.size()))
        own = torch.from_numpy(values_of(hvd.rank(), rows))
        total = hvd.allreduce(own, op=hvd.Sum)
        halves = hvd.allreduce(own, op=hvd.Sum, compression=hvd.Compression.fp16)
        np.testing.assert_allclose(total, exact, atol=1e-5)
        np.testing.assert_allclose(halves, exact, atol=2e-2)
        assert torch.equal(hvd.allgather(hvd.reducescatter(own, op=hvd.Sum)), total)
        found += [hashlib.sha256(each.numpy()).hexdigest() for each in (total, halves)]
    return found


@pytest.mark.oldest
def test_all_give_the_same_bits_under_mpirun(pools):
    job, results = pools[MPI_HOSTS], []
    for transport, name in NAMES.items():
        line = job.printed_by(job.configure, PERSEUS_TRANSPORT=transport)
        assert f"transport shared memory and {name}, two levels" in line
        assert job.run(lambda: (hvd.mpi_enabled(), hvd.gloo_enabled())) == [(True, False)] * 5
        results += job.run(digests_of_inexact_results)
    assert all(each == results[0] for each in results)


@pytest.mark.parametrize("shape", [TCP_HOSTS, MPI_HOSTS], ids=["TCP", "MPI"])
def test_no_byte_waits_for_the_gil(pools, tmp_path, shape):
    def reduce():
        tensor = torch.full([3_000_000], hvd.rank() + 1.0)
        handle = hvd.allreduce_async_(tensor, op=hvd.Sum)
        if hvd.rank() == 0:
            hvd.synchronize(handle)
            (tmp_path / "done").touch()
        else:
            wait = f"""timeout 30 sh -c 'until [ -e "{tmp_path}/done" ]; do sleep .05; done'"""
            assert ctypes.PyDLL(None).system(wait.encode()) == 0  # which keeps the GIL
        return hvd.synchronize(handle).unique().tolist()

    job = pools[shape].configure()
    assert job.run(reduce) == [[job.size * (job.size + 1) / 2]] * job.size


def test_mpi_is_refused_where_the_ranks_have_not_met_through_it(pools):
    def start():
        hvd.shutdown()
        with environment({"PERSEUS_TRANSPORT": "mpi"}), pytest.raises(SettingsError) as error:
            hvd.init()
        return str(error.value)

    job = pools[TCP_HOSTS].configure()
    job.forget_job()
    assert all("PERSEUS_TRANSPORT is mpi, but" in each for each in job.run(start))


def test_on_one_host_it_has_no_effect(pools):
    job = pools[TWO_RANKS]
    line = job.printed_by(job.configure, PERSEUS_TRANSPORT="MPI")
    assert "no effect in this job: PERSEUS_TRANSPORT" in line
