"""However a forked child ends, it keeps its exit status and leaves its parent's job alone."""

import pytest

from support import launchers, warm
from support.groups import HAS_BACKEND
from support.jobs import TWO_RANKS, Shape
from support.processes import Processes

pytestmark = pytest.mark.oldest

PROGRAM = """
import os, sys, torch
{start}

def reach_the_end():
    pass

def raise_error():
    raise KeyError("of the child")

def raise_exit():
    raise SystemExit(4)

endings = [(reach_the_end, 0), (sys.exit, 0), (lambda: sys.exit(3), 3), (raise_exit, 4)]
for end, expected in [*endings, (raise_error, 1)]:
    child = os.fork()
    if child == 0:
        end()
        break
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == expected
    assert total(torch.ones(100_000)).unique().tolist() == [2]
else:
    os.write(1, b"the parent is through\\n")
"""

HOROVOD = """
import perseus.torch.horovod as hvd
hvd.init()
model = torch.nn.Linear(2, 2)
optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1))
model(torch.ones(2)).sum().backward()
optimizer.step()
def total(x):
    return hvd.allreduce(x, op=hvd.Sum)
"""

# The parent's own calls still work, and its MPI is still finalised, or mpirun would complain.
THROUGH_MPI = f"""{HOROVOD}
from mpi4py import MPI
def total(x):
    assert MPI.COMM_WORLD.allreduce(1) == 2 and not MPI.Is_finalized()
    return hvd.allreduce(x, op=hvd.Sum)
"""

BY_HAND = """
import atexit, mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
MPI.Init_thread()
atexit.register(MPI.Finalize)
sys.excepthook = lambda *error: (sys.__excepthook__(*error), MPI.COMM_WORLD.Abort(9))
"""

BACKEND = """
import perseus, torch.distributed as dist
dist.init_process_group("perseus")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
model(torch.ones(2)).sum().backward()
def total(x):
    dist.all_reduce(x)
    return x
"""

MPIRUN, TORCH = Shape(launchers.mpirun, (0, 0)), Shape(launchers.by_hand, (0, 0))

STARTS = {
    "Perseus imports MPI": (MPIRUN, THROUGH_MPI),
    "the program imports MPI": (MPIRUN, "from mpi4py import MPI" + THROUGH_MPI),
    "Perseus starts MPI": (MPIRUN, "import mpi4py; mpi4py.rc.initialize = False" + THROUGH_MPI),
    "the program starts and ends MPI": (MPIRUN, BY_HAND + THROUGH_MPI),
    "MPI between hosts": (Shape(launchers.mpirun_on_hosts, (0, 1)), THROUGH_MPI),
    "TCP between hosts": (Shape(launchers.by_hand_on_hosts, (0, 1)), HOROVOD),
    "perseusrun": (TWO_RANKS, HOROVOD),
    "torch's variables": (TORCH, HOROVOD),
    **({"the backend": (TORCH, BACKEND)} if HAS_BACKEND else {}),
}


@pytest.mark.parametrize("name", STARTS)
def test_children_end_in_every_way(pools, name):
    shape, start = STARTS[name]
    command = [warm.python(), "-c", PROGRAM.format(start=start)]
    output = Processes(pools.launch(shape, command)).succeed(60)
    assert output.count("the parent is through") == 2
    assert output.count("Traceback") == output.count("KeyError: 'of the child'") == 2, output
