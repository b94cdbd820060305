"""The kinds of job that the conformance tests run on."""

import dataclasses
import functools
import json

from support import gpu, launchers
from support.pool import Pool


@dataclasses.dataclass(frozen=True)
class Shape:
    launcher: object
    host_of_rank: tuple

    @property
    def has_network(self):
        return len(set(self.host_of_rank)) > 1


ONE_RANK = Shape(launchers.alone, (0,))
TWO_RANKS = Shape(launchers.perseusrun, (0, 0))
THREE_RANKS = Shape(launchers.perseusrun, (0, 0, 0))
MPI_RANKS = Shape(launchers.mpirun, (0, 0, 0, 0))
# A machine with a GPU need not have mpirun.
FOUR_RANKS = Shape(launchers.perseusrun, (0, 0, 0, 0)) if gpu.IS_REAL else MPI_RANKS
TCP_HOSTS = Shape(launchers.by_hand_on_hosts, (0, 1, 0, 2))
MPI_HOSTS = Shape(launchers.mpirun_on_hosts, (0, 0, 1, 1, 1))


def on_hosts(*host_of_rank):
    """The shape and the variables of a job whose hosts are pretended, and meet over loopback."""
    shape = {2: TWO_RANKS, 3: THREE_RANKS}[len(host_of_rank)]
    return shape, {"TEST_HOSTS": json.dumps(host_of_rank), "PERSEUS_GLOO_NETWORK_INTERFACE": "lo"}


# Gradients are uncompressed throughout, so that results can be held to tight bounds.
_EXACT = {"PERSEUS_ALLREDUCE_DTYPE": "1"}
_FLAT = {**_EXACT, "PERSEUS_ALLREDUCE_MODE": "0"}
_TWO_LEVELS = {**_EXACT, "PERSEUS_ALLREDUCE_MODE": "1"}
_LANES = "PERSEUS_ALLREDUCE_STREAMS"

# A test whose id has "GPU" in it gets the mark `gpu`.
GPU_KINDS = {
    "GPU, NCCL, 2 ranks": (TWO_RANKS, {**_EXACT, **gpu.variables(seed=1)}),
    "GPU, NCCL, 3 ranks, 12 lanes": (
        THREE_RANKS,
        {**_EXACT, **gpu.variables(seed=2, lazy=1, collective_slots=1), _LANES: "12"},
    ),
    "GPU, NCCL, 4 ranks, two levels, 1 lane": (
        FOUR_RANKS,
        {**_TWO_LEVELS, **gpu.variables(hosts=[0, 0, 1, 1], seed=3), _LANES: "1"},
    ),
    "GPU, CPU-Reduce, 2 ranks": (TWO_RANKS, gpu.variables(nccl=False, seed=4, lazy=1)),
}

CONFORMANCE = {
    "1 rank": (ONE_RANK, {}),
    "2 ranks": (TWO_RANKS, {}),
    "3 ranks, 12 lanes": (THREE_RANKS, {_LANES: "12"}),
    "4 ranks, mpirun, 1 lane": (MPI_RANKS, {_LANES: "1"}),
    "TCP, two levels": (TCP_HOSTS, _EXACT),
    "TCP, flat": (TCP_HOSTS, _FLAT),
    "Gloo, two levels": (TCP_HOSTS, {**_EXACT, "PERSEUS_TRANSPORT": "gloo"}),
    "MPI, two levels": (MPI_HOSTS, _EXACT),
    "MPI, flat": (MPI_HOSTS, _FLAT),
    **GPU_KINDS,
}

# One kind for each transport, all with at least 3 ranks.
TRANSPORTS = [
    "3 ranks, 12 lanes",
    "TCP, two levels",
    "MPI, two levels",
    "GPU, NCCL, 3 ranks, 12 lanes",
]


class Pools:
    """Keeps one pool of each shape, and replaces one that a test has used up."""

    def __init__(self, get_network):
        self._get_network = get_network
        self._pools = {}

    def launch(self, shape, command):
        if shape.has_network:
            return shape.launcher(self._get_network(), shape.host_of_rank, command)
        return shape.launcher(len(shape.host_of_rank), command)

    def __getitem__(self, shape):
        if shape not in self._pools or not self._pools[shape].is_usable:
            launch = functools.partial(self.launch, shape)
            self._pools[shape] = Pool(len(shape.host_of_rank), launch)
        return self._pools[shape]

    def close(self):
        """Ranks that have run hundreds of tests must still exit cleanly."""
        ending = [pool.hang_up() for pool in self._pools.values() if pool.is_usable]
        try:
            for processes in ending:
                processes.succeed()
        finally:
            for processes in ending:
                processes.stop()
