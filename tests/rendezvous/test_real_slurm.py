"""Jobs under Slurm itself, on two nodes."""

import shlex
import sys

import pytest

from support import counting_program, launchers, warm
from support.counting_program import lines, printed

# It needs no torch, and so no warm process, whose ancestors would not be Slurm's.
_SIZE = "from perseus.runtime import current; current.init(); print('size', current.world().size)"
SIZE = shlex.join([sys.executable, "-c", _SIZE])


def counting(*front_ends):
    return shlex.join([warm.python(), counting_program.__file__, *front_ends])


def test_horovod_and_then_ddp_with_no_variables(slurm):
    output = slurm.run(f"srun -N2 -n3 -m cyclic {counting('hvd', 'gloo')}").succeed(60)
    assert printed(output) == lines("gloo", [0, 0, 1]) + lines("hvd", [0, 0, 1])


def test_a_heterogeneous_step_whose_rank_0_is_on_the_second_node(slurm):
    program = counting("import", "gloo", "hvd")
    output = slurm.run(f"srun -w beta -n1 {program} : -w alpha -n2 {program}").succeed(60)
    assert printed(output) == lines("gloo", [0, 0, 1]) + lines("hvd", [0, 0, 1])


@pytest.mark.oldest
@pytest.mark.parametrize("pmi", ["pmi2", "pmix"])
def test_mpi_is_used_if_its_library_speaks_the_sites_pmi(slurm, pmi):
    """Debian's Open MPI has only PMIx, and conda-forge's MPICH only PMI."""
    output = slurm.run(f"srun -n2 {counting('hvd')}", SLURM_MPI_TYPE=pmi).succeed(60)
    speaks_it = launchers.is_open_mpi() == (pmi == "pmix")
    assert printed(output) == lines("MPI" if speaks_it else "hvd", [0, 1])
    assert ("cannot use srun's PMI" in output) != speaks_it


@pytest.mark.parametrize("pmi", ["none", "pmix"])
def test_what_is_typed_in_a_shell_is_alone_but_its_srun_is_not(slurm, pmi):
    (slurm.folder / "typed").write_text(f"{SIZE}\nsrun --overlap --mpi=none {SIZE}; exit\n")
    terminal = f"script -qec 'srun -n2 --mpi={pmi} --pty bash --norc' /dev/null"
    output = slurm.run(f"(cat typed; sleep 60) | (({terminal}); kill 0)").finish(60).output
    assert (output.count("size 1"), output.count("size 2")) == (1, 2), output
    assert "was typed at the terminal" in output


def test_tasks_in_containers_from_an_srun_that_is_typed(slurm):
    """They inherit the terminal's variables, and cannot see their ancestors."""
    inside = f"unshare --pid --fork --mount-proc {SIZE}"
    (slurm.folder / "typed").write_text(f"{inside}\nsrun --overlap {inside}; exit\n")
    terminal = "script -qec 'srun -n2 --pty bash --norc' /dev/null"
    output = slurm.run(f"(cat typed; sleep 60) | (({terminal}); kill 0)").finish(30).output
    assert (output.count("size 1"), output.count("size 2")) == (1, 2), output


def test_tasks_with_a_terminal_are_one_job(slurm):
    (slurm.folder / "task").write_text(f"{SIZE} > size-$SLURM_PROCID\n")
    slurm.run("script -qec 'srun -n2 --pty sh task' /dev/null; grep -h size size-?").succeed(60)
    assert [(slurm.folder / f"size-{rank}").read_text() for rank in (0, 1)] == ["size 2\n"] * 2


def test_a_batch_script_from_a_step_is_alone_but_its_srun_is_not(slurm):
    (slurm.folder / "batch").write_text(f"#!/bin/sh\nsrun {SIZE}\nexec {SIZE}\n")
    submit = "[ $SLURM_PROCID = 1 ] || sbatch --wait -n2 -o batch.out batch"
    output = slurm.run(f"srun -n2 sh -c '{submit}' && cat batch.out").succeed(60)
    assert (output.count("size 1"), output.count("size 2")) == (1, 2), output


# Last, since slurmctld dies after such a job.
def test_rank_0_on_another_node_than_the_first(slurm):
    line = f"srun -n3 -m arbitrary -w beta,alpha,beta {counting('hvd')}"
    assert printed(slurm.run(line).succeed(60)) == lines("hvd", [0, 0, 1])
