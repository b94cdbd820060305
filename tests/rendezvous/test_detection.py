"""Which launcher an environment stands for. No sign of a job may end in a rank that is alone."""

import random

import pytest

from perseus.errors import SettingsError, StartError
from perseus.rendezvous.detection import Launch, Launcher, detect


def variables(text):
    return dict(each.split("=") for each in text.split())


STEP = "SLURM_JOB_ID=1 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4 SLURM_NTASKS=4 SLURM_PROCID=2"
HOROVOD = "HOROVOD_RANK=1 HOROVOD_SIZE=3"
HOROVODRUN = f"{HOROVOD} HOROVOD_GLOO_RENDEZVOUS_ADDR=a"
AGENT = f"{HOROVOD} RANK=1 WORLD_SIZE=3 PERSEUS_AGENT_DIR=d"
PERSEUSRUN = f"{AGENT} PERSEUS_RENDEZVOUS_DIR=d"
OPEN_MPI = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=3"
TORCHRUN = "RANK=5 WORLD_SIZE=6 TORCHELASTIC_RUN_ID=x"

JOBS = {
    STEP: Launch(Launcher.SRUN, 2, 4),
    f"{STEP} RANK=0 WORLD_SIZE=1": Launch(Launcher.SRUN, 2, 4),
    f"{STEP} RANK=9 WORLD_SIZE=16": Launch(Launcher.TORCHRUN, 9, 16),
    f"{STEP} PMI_SIZE=4 PMI_RANK=2 RANK=2 WORLD_SIZE=4": Launch(Launcher.SRUN, 2, 4),
    f"{STEP} PMI_SIZE=4 PMI_RANK=2 RANK=5 WORLD_SIZE=8": Launch(Launcher.TORCHRUN, 5, 8),
    f"{STEP} PMIX_RANK=2 PMIX_NAMESPACE=slurm.pmix.1.0": Launch(Launcher.SRUN, 2, 4),
    f"{STEP} PMI_SIZE=9 PMI_RANK=0 PMI_JOBID=1.7": Launch(Launcher.SRUN, 2, 4),
    f"{STEP} PMIX_RANK=7 PMIX_NAMESPACE=prterun-a-1@1": Launch(Launcher.MPIRUN, 7, None),
    f"{STEP} PMI_SIZE=4 PMI_RANK=3 MPI_LOCALNRANKS=1": Launch(Launcher.MPIRUN, 3, 4),
    f"{STEP} {OPEN_MPI}": Launch(Launcher.MPIRUN, 1, 3),
    f"{STEP} {TORCHRUN}": Launch(Launcher.TORCHRUN, 5, 6),
    f"{STEP} {HOROVODRUN}": Launch(Launcher.HOROVODRUN, 1, 3),
    f"{STEP} {PERSEUSRUN}": Launch(Launcher.PERSEUSRUN, 1, 3),
    "PMI_PORT=a:1 PMI_ID=3": Launch(Launcher.MPIRUN, 3, None),
    "PALS_RANKID=3": Launch(Launcher.MPIRUN, 3, None),
    f"{HOROVODRUN} RANK=0 WORLD_SIZE=1": Launch(Launcher.HOROVODRUN, 1, 3),
    f"{HOROVODRUN} OMPI_COMM_WORLD_SIZE=1": Launch(Launcher.HOROVODRUN, 1, 3),
    f"{HOROVODRUN} HOROVOD_RANK=0 HOROVOD_SIZE=1 {OPEN_MPI}": Launch(Launcher.MPIRUN, 1, 3),
    f"{PERSEUSRUN} PERSEUS_USE_DDP_LAUNCHER=1": Launch(Launcher.PERSEUSRUN, 1, 3),
    f"{PERSEUSRUN} PERSEUS_USE_DDP_LAUNCHER=0": Launch(Launcher.PERSEUSRUN, 1, 3),
    f"{PERSEUSRUN} {TORCHRUN}": Launch(Launcher.TORCHRUN, 5, 6),
    f"{PERSEUSRUN} RANK=3 WORLD_SIZE=6": Launch(Launcher.TORCHRUN, 3, 6),
    f"{PERSEUSRUN} RANK=0 WORLD_SIZE=1": Launch(Launcher.PERSEUSRUN, 1, 3),
    f"{AGENT} {OPEN_MPI} RANK=3 WORLD_SIZE=6": Launch(Launcher.TORCHRUN, 3, 6),
    f"{AGENT} {OPEN_MPI}": Launch(Launcher.MPIRUN, 1, 3),
}


@pytest.mark.parametrize("text", JOBS)
def test_a_job(text):
    assert detect(variables(text)) == JOBS[text]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "RANK=8",
        "RANK=0 MASTER_ADDR=a",
        "RANK=0 WORLD_SIZE=1",
        "HOROVOD_RANK=0 HOROVOD_SIZE=1",
        "SLURM_JOB_ID=1 SLURM_NTASKS=4 SLURM_PROCID=0",
        f"{STEP} SLURM_PROCID=0 SLURM_PTY_PORT=1 PMIX_RANK=0",
        f"{STEP} SLURM_PROCID=0 SLURM_NTASKS=1 SLURM_GTIDS=0 PMI_SIZE=4 PMI_RANK=3",
    ],
)
def test_a_lone_process(text):
    assert detect(variables(text)).size == 1


@pytest.mark.parametrize(
    "text",
    [
        *(HOROVOD, "HOROVOD_SIZE=2", "HOROVOD_RANK=1", "WORLD_SIZE=2", "SLURM_PROCID=1"),
        *("HOROVOD_LOCAL_SIZE=2", "HOROVOD_CROSS_SIZE=2", "LOCAL_WORLD_SIZE=2"),
        "RANK=1 MASTER_ADDR=a",
    ],
)
def test_a_job_that_cannot_be_joined(text):
    with pytest.raises(StartError, match=r"would train alone\. Start the job with perseusrun"):
        detect(variables(text))


@pytest.mark.parametrize("text", JOBS)
def test_with_variables_lost_a_later_rank_is_never_alone(text):
    """As when a wrapper or a container passes on only some of them."""
    dice, whole = random.Random(text), variables(text)
    signs = ("SLURM_PROCID", "HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "PMI_ID", "PALS_RANKID")
    for _ in range(300):
        some = {name: value for name, value in whole.items() if dice.random() < 0.6}
        says_alone = "1" in map(some.get, ("WORLD_SIZE", "HOROVOD_SIZE", "OMPI_COMM_WORLD_SIZE"))
        try:
            size = detect(some).size
        except (SettingsError, StartError):
            continue
        assert size != 1 or says_alone or all(some.get(x, "0") == "0" for x in signs), some
