"""FOLDER: notes a signal, trains a little longer with all its children, and then saves."""

import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import torch

import perseus.torch.horovod as hvd

heard = []
# They start before the handlers are set, so any of the signals would end them.
manager, pool = multiprocessing.Manager(), multiprocessing.Pool(1)
shared = manager.dict()
batches = iter(torch.utils.data.DataLoader(range(10**6), num_workers=1))
for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
    signal.signal(number, lambda number, _: heard.append(number))
hvd.init()


@hvd.elastic.run
def train(state):
    def step():
        shared["batch"] = pool.apply_async(int, next(batches)).get(5)
        state.commit()
        time.sleep(0.02)
        return int(hvd.allreduce(torch.tensor(len(heard)), op=hvd.Min))

    step()
    for count in (1, 2):
        print("ready")
        while step() < count:
            pass
        for _ in range(10):
            step()


train(hvd.elastic.ObjectState())
if hvd.rank() == 0:
    time.sleep(float(os.environ.get("SECONDS_TO_SAVE", 0)))
    print("saving")
    Path(sys.argv[1], "checkpoint").write_text(" ".join(map(str, heard)))
sys.exit(128 + heard[-1])
