"""surviving_program FOLDER: trains as FOLDER/plan.json says, on one batch whatever the size.

Each rank writes what happens to it into FOLDER/events, as lines of JSON.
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
from perseus.torch.optim import ShardedOptimizer, mixed_precision
from support.reference import bits, values

BATCH, WIDTH = 12, 40


def make_training():
    torch.manual_seed(0)
    layers = torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh(), torch.nn.Linear(WIDTH, WIDTH)
    model = torch.nn.Sequential(*layers)
    return model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def make_scheduler(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)


def take_step(model, optimizer, scheduler, step, rank=0, size=1):
    inputs, targets = values(0, (2, BATCH, WIDTH), seed=step)[:, rank::size]
    optimizer.zero_grad()
    (model(inputs).float() - targets).square().mean().backward()
    optimizer.step()
    scheduler.step()


def tell(event, **more):
    line = json.dumps({"event": event, "rank": hvd.rank(), "pid": os.getpid(), **more})
    with open(FOLDER / "events", "a") as events:
        events.write(line + "\n")


def tell_weights(event, state):
    digest = hashlib.sha256(b"".join(map(bits, state.model.parameters()))).hexdigest()
    tell(event, step=state.step, size=hvd.size(), digest=digest)


def act_on_cues(step):
    for who, when, name in PLAN.get("signals", ()):
        if (who, when) == (FIRST_RANK, step):
            if name == "raise":
                raise KeyError("out of data")
            os.kill(os.getpid(), getattr(signal, name))


@hvd.elastic.run
def train(state):
    workers = PLAN.get("loader", 0)
    batches = iter(torch.utils.data.DataLoader(range(10**6), num_workers=workers))
    assert torch.all(state.ballast == state.step)
    tell_weights("start", state)
    while state.step < PLAN["steps"]:
        act_on_cues(state.step)
        next(batches)
        take_step(state.model, state.optimizer, state.scheduler, state.step, hvd.rank(), hvd.size())
        state.step += 1
        state.ballast += 1
        tell_weights("step", state)
        if state.step % PLAN.get("commit_every", 1) == 0:
            state.commit()
        time.sleep(PLAN.get("pause", 0))
    while PLAN.get("never_ends"):
        state.commit()


def own_handler(*_):
    print("own handler finds", sorted(os.listdir(os.environ["PERSEUS_CHECKPOINT_DIR"])))
    sys.exit(PLAN["handler"])


def main():
    model, optimizer = make_training()
    if PLAN.get("sharded O2"):
        optimizer = ShardedOptimizer(optimizer, model.named_parameters())
        model, optimizer = mixed_precision(model, optimizer, dtype=torch.bfloat16)
    else:
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    if "handler" in PLAN:
        signal.signal(signal.SIGTERM, own_handler)
    ballast = torch.zeros(PLAN.get("ballast", 1))  # which makes a write take its time
    scheduler = make_scheduler(optimizer)
    state = hvd.elastic.TorchState(model, optimizer, scheduler=scheduler, step=0, ballast=ballast)
    (hvd.elastic.run(train) if PLAN.get("nested") else train)(state)
    tell_weights("end", state)
    if hvd.rank() == 0:
        torch.save(model.state_dict(), FOLDER / "result")


if __name__ == "__main__":
    FOLDER = Path(sys.argv[1])
    PLAN = json.loads((FOLDER / "plan.json").read_text())
    hvd.init()
    FIRST_RANK = hvd.rank()
    main()
