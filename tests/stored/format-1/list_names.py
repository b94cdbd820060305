"""Wrote public-names.txt, with Perseus at commit 910c86f. Never make it again.

It needs real Horovod, which says what is public in the submodules:

    PYTHONPATH=tests python tests/stored/format-1/list_names.py
"""

import inspect
import operator
import re
import tempfile

import horovod.torch
import torch

import perseus.errors
import perseus.torch.horovod as hvd
from perseus.torch import optim
from support import public_names, stored
from support.differential import surface
from support.processes import ROOT

PRIVATE_IN_HOROVOD = (
    "_compression _handles _parameter_names _requires_update _should_synchronize _synchronized"
)


def public(names):
    return sorted(name for name in names if not name.startswith("_"))


def members(name):
    """Of a class, apart from those that it has from torch or Python."""
    value = operator.attrgetter(name)(roots)
    if not inspect.isclass(value) or value is perseus.Strategy:
        return []
    own = [each for each in value.__mro__ if each.__module__.startswith("perseus")]
    found = {member for each in own for member in (*vars(each), *getattr(each, "__members__", ()))}
    return [f"{name}.{member}" for member in public(found)]


hvd.init()
roots = public_names.roots()
settings = (ROOT / "docs/settings.md").read_text()

names = ["perseus.__version__", "perseus.run", "perseus.Strategy", "perseus.Strategy.apply"]
names += [f"perseus.errors.{name}" for name in public(vars(perseus.errors))]
for prefix, module in (("hvd", hvd), ("hvd.elastic", hvd.elastic), ("optim", optim)):
    for name in module.__all__:
        names += [f"{prefix}.{name}", *members(f"{prefix}.{name}")]
for submodule in public_names.SUBMODULES:
    ours = operator.attrgetter(submodule)(hvd)
    for name in surface._of_module(horovod.torch, f".{submodule}"):
        is_new = getattr(ours, name) is not getattr(hvd, name, getattr(hvd.elastic, name, None))
        path = f"hvd.{submodule}.{name}"
        names += [path, *(members(path) if is_new else ())]
of_torch = set(dir(stored.sgd(stored.Model()))) | set(dir(torch.utils.data.Sampler))
added = [*public(set(dir(roots.optimizer)) - of_torch), "step", "zero_grad", "add_param_group"]
for owner in ("optimizer", "sharded_optimizer"):
    names += [f"{owner}.{name}" for name in added + PRIVATE_IN_HOROVOD.split()]
names += ["o2_optimizer.scale_loss"]
names += [f"sampler.{name}" for name in public(vars(roots.sampler)) if name != "is_resuming"]
fields = re.findall(r"(?m)^\| (.*?) \|", settings.partition("| field | variable |")[2])
names += [f"strategy.{name}" for name in re.findall(r"`([a-z_]+)`", " ".join(fields))]
lines = [f"{name} {public_names.describe(roots, name)}" for name in names]

variables = re.findall(r"(?m)^\| `([A-Z][A-Z0-9_]+)` \|", settings)
variables += ["HOROVOD_CYCLE_TIME", "HOROVOD_CACHE_CAPACITY", "HOROVOD_START_TIMEOUT"]
variables += ["HOROVOD_ELASTIC_TIMEOUT", "PERSEUS_JOB_SECRET"]
with tempfile.TemporaryDirectory() as folder:
    lines += [f"${v} {public_names.describe_variable(v, f'{folder}/file')}" for v in variables]
    hvd.shutdown()
lines += [f"{flag} {text}" for flag, text in public_names.flags().items()]
(stored.FOLDER / "public-names.txt").write_text("".join(f"{line}\n" for line in lines))
