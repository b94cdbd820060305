"""counting_program.py FRONT_END...: prints what each front end makes of the job, in that order."""

import os
import re
import sys

import torch
import torch.distributed as dist


def say(front_end, size, total, local_rank):
    os.write(1, f"{front_end}: {size} ranks add up to {total:g}, local {local_rank}\n".encode())


def use_horovod():
    import perseus.torch.horovod as hvd

    hvd.init()
    total = hvd.allreduce(torch.tensor(hvd.rank() + 1.0), op=hvd.Sum)
    say("MPI" if hvd.mpi_enabled() else "hvd", hvd.size(), total, hvd.local_rank())


def use_ddp(backend):
    """The gradient is the mean of the ranks' inputs."""
    dist.init_process_group(backend)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    model(torch.tensor([dist.get_rank() + 1.0])).backward()
    size = dist.get_world_size()
    say(backend, size, round(model.module.weight.grad.item() * size, 2), os.environ["LOCAL_RANK"])
    del model
    dist.barrier()
    dist.destroy_process_group()


def lines(front_end, local_ranks):
    """What all ranks print."""
    size = len(local_ranks)
    total = size * (size + 1) // 2
    return sorted(f"{front_end}: {size} ranks add up to {total}, local {x}" for x in local_ranks)


def printed(output):
    return sorted(re.findall(r"\w+: \d+ ranks add up to .*\d", output))


if __name__ == "__main__":
    for word in sys.argv[1:]:
        if word == "import":
            import perseus  # noqa: F401
        else:
            use_horovod() if word == "hvd" else use_ddp(word)
