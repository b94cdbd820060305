"""elastic_program FOLDER: trains as FOLDER/plan.json says, and has its workers fail on cue.

Each worker writes what happens to it into FOLDER/events, as lines of JSON.
"""

import hashlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch

import perseus.torch.horovod as hvd
from perseus.runtime import linking
from perseus.torch.optim import ShardedOptimizer, synchronize_weights
from perseus.transport import inside_host
from support.reference import bits, values

SAMPLES, BATCH, WIDTH = 61, 2, 5
DATA = values(0, (SAMPLES, 2, WIDTH))


def make_training():
    model = torch.nn.Sequential(
        torch.nn.Linear(WIDTH, 8), torch.nn.Tanh(), torch.nn.Linear(8, WIDTH)
    )
    return model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def make_scheduler(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)


def loss_of(model, indices):
    return (model(DATA[indices, 0]) - DATA[indices, 1]).square().mean()


class Worker:
    def __init__(self, folder):
        self.folder = folder
        self.plan = json.loads((folder / "plan.json").read_text())
        self.number = int(os.environ["PERSEUS_WORKER"])
        self.resets = 0

    def tell(self, event, **more):
        line = json.dumps({"event": event, "worker": self.number, "time": time.time(), **more})
        with open(self.folder / "events", "a") as events:
            events.write(line + "\n")

    def cue(self, place, step=None):
        """A fault is for a worker's number, or for whichever has a rank, as in "rank 0"."""
        for who, where, when, how in self.plan["faults"]:
            if (where, when) == (place, step) and who in (
                self.number,
                f"rank {os.environ['HOROVOD_RANK']}",
            ):
                self.tell("fault")
                if how == "raise":
                    raise KeyError("out of data")
                sys.exit(0) if how == "exit" else os.kill(os.getpid(), getattr(signal, how))

    def cue_before(self, owner, method, place):
        original = getattr(owner, method)

        def cued(*arguments):
            self.cue(place, self.resets)
            return original(*arguments)

        setattr(owner, method, cued)

    def is_done(self, state):
        """It goes on for as long as the test has not made that file."""
        is_over = len(state.history) >= self.plan["steps"] and not (self.folder / "go on").exists()
        return bool(hvd.allreduce(torch.tensor(is_over), op=hvd.Min, name="done"))


class Cued(hvd.elastic.TorchState):
    def save(self):
        self.worker.cue("commit", len(self.history))
        super().save()

    def sync(self):
        self._handlers["model"].sync()
        self.worker.cue("sync", self.worker.resets)
        super().sync()

    def restore(self):
        self.worker.resets += 1
        super().restore()


@hvd.elastic.run
def train(state, worker):
    worker.tell("start", rank=hvd.rank(), size=hvd.size(), local=hvd.local_rank(), pid=os.getpid())
    assert os.environ["HOROVOD_RANK"] == str(hvd.rank())
    while True:
        state.sampler.set_epoch(state.epoch)
        for batch in torch.utils.data.BatchSampler(state.sampler, BATCH, False):
            worker.cue("step", len(state.history))
            loss_of(state.model, batch).backward()
            state.optimizer.step()
            state.optimizer.zero_grad()
            state.scheduler.step()
            state.sampler.record_batch(0, BATCH)
            state.history.append([state.epoch, hvd.allgather(torch.tensor([batch])).tolist()])
            if len(state.history) % worker.plan["commit_every"] == 0:
                state.commit()
                worker.tell("commit", step=len(state.history), last=state.history[-1])
            else:
                state.check_host_updates()
            if worker.is_done(state):
                return synchronize_weights(state.optimizer)
            time.sleep(worker.plan["pause"])
        state.epoch += 1


def main(folder):
    worker = Worker(folder)
    worker.cue_before(inside_host.HostLinks, "connect", "linking")
    worker.cue_before(linking.Linking, "open_network", "network")
    worker.cue("import")
    hvd.init()
    torch.manual_seed(worker.number)
    model, plain = make_training()
    distribute = ShardedOptimizer if os.environ.get("SHARDED") else hvd.DistributedOptimizer
    optimizer = distribute(plain, model.named_parameters())
    sampler = hvd.elastic.ElasticSampler(range(SAMPLES))
    state = Cued(
        model, optimizer, sampler=sampler, scheduler=make_scheduler(optimizer), epoch=0, history=[]
    )
    state.worker = worker
    state.register_reset_callbacks([lambda: worker.tell("reset", size=hvd.size())])
    model[0].weight.register_hook(lambda _: worker.cue("backward", len(state.history)))
    train(state, worker)
    digest = hashlib.sha256(b"".join(map(bits, model.parameters()))).hexdigest()
    worker.tell("end", digest=digest, size=hvd.size())
    while (folder / "events").read_text().count('"end"') < hvd.size():
        time.sleep(0.01)
    worker.cue("end")
    if hvd.rank() == 0:
        torch.save((model.state_dict(), state.history), folder / "result")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
