"""Wrote this folder's pickles and states, with Perseus at commit 910c86f. Never make them again.

It ran on Python 3.9 and torch 2.1, whose files later versions read too:

    PYTHONPATH=tests perseusrun -np 3 python tests/stored/format-1/make.py
"""

import pickle

import torch

import perseus
import perseus.torch.horovod as hvd
from support import stored


def save(value, name):
    if hvd.rank() == 0:
        torch.save(value, stored.FOLDER / name)


def save_whole(name, make=stored.sgd, **options):
    model = stored.Model()
    optimizer = hvd.DistributedOptimizer(make(model), model.named_parameters(), **options)
    passes, is_sparse = optimizer.backward_passes_per_step, optimizer.sparse_as_dense
    stored.train(optimizer, stored.STEPS_BEFORE, passes, is_sparse)
    save(optimizer, f"optimizer-{name}.pt")


def save_strategy(name, **fields):
    if hvd.rank() == 0:
        data = pickle.dumps(perseus.Strategy(**fields))
        (stored.FOLDER / f"strategy-{name}.pickle").write_bytes(data)


hvd.init()

save_whole("default")
save_whole("sum", op=hvd.Sum, backward_passes_per_step=2)
save_whole("predivide", gradient_predivide_factor=4.0, backward_passes_per_step=3)
save_whole("fp16", compression=hvd.Compression.fp16)
save_whole("adasum", lambda model: stored.sgd(model, momentum=0), op=hvd.Adasum)
save_whole("sparse-as-dense", sparse_as_dense=True)
save_whole("process-set", process_set=hvd.add_process_set(stored.PAIR))
save_whole("lamb", stored.lamb)

for name, arguments in stored.STATES.items():
    model, optimizer = stored.build(*arguments)
    stored.train(optimizer, stored.STEPS_BEFORE)
    save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, f"state-{name}.pt")

sampler = hvd.elastic.ElasticSampler(range(30), seed=5)
sampler.set_epoch(2)
for index in range(2):
    sampler.record_batch(index, 2)
save(sampler.state_dict(), "state-sampler.pt")

save_strategy("empty")
save_strategy("fp16", half="fp16")
save_strategy("bf16", half="bf16")
save_strategy(
    "many",
    wire="uncompressed",
    gradient_scale="auto",
    nan_check=True,
    lanes=2,
    bucket_count=2,
    mode="flat",
    accumulated_steps=2,
    power_sgd="batched",
    power_sgd_rank=3,
    power_sgd_start=50,
    tunes=False,
    timeout=45,
    perf_check_steps=500,
)
