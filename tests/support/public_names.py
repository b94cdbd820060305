"""Describes a public name in one line, and tells whether a later description keeps its promise."""

import ast
import enum
import importlib
import inspect
import operator
import re
import sys
import types
import warnings
from itertools import zip_longest

import torch

import perseus
import perseus.errors
import perseus.torch.horovod as hvd
from perseus.torch import optim
from support import stored
from support.pool import environment
from support.processes import Processes

SUBMODULES = (
    *("mpi_ops", "compression", "functions", "optimizer", "sync_batch_norm"),
    *("elastic.state", "elastic.sampler"),
)


def roots():
    """What the names start from. It needs a running job."""
    for name in SUBMODULES:
        importlib.import_module(f"{hvd.__name__}.{name}")
    return types.SimpleNamespace(
        perseus=perseus,
        hvd=hvd,
        optim=optim,
        optimizer=stored.build(stored.sgd)[1],
        sharded_optimizer=stored.build(stored.sgd, shards=True)[1],
        o2_optimizer=stored.build(stored.sgd, is_o2=True)[1],
        sampler=hvd.elastic.ElasticSampler(range(3)),
        strategy=perseus.Strategy(),
    )


def _literal(value):
    if value is hvd.global_process_set:
        return "global_process_set"
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, (int, float, str, tuple, torch.dtype, type(None))):
        return repr(value)
    return getattr(value, "__name__", "...")


class _Text(str):
    __repr__ = str.__str__


def _parameters(function):
    parameters = [
        each.replace(
            annotation=each.empty,
            default=each.empty if each.default is each.empty else _Text(_literal(each.default)),
        )
        for each in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters))


def describe(roots, name):
    value = operator.attrgetter(name)(roots)
    if inspect.isclass(value) and issubclass(value, Exception):
        bases = " ".join(each.__name__ for each in value.__mro__[1:-2])
        return f"raised as {bases}"
    if inspect.isclass(value):
        has_own = getattr(value.__init__, "__module__", "").startswith("perseus")
        # A Strategy's keywords are listed as its fields.
        return _parameters(value) if has_own and value is not perseus.Strategy else "exists"
    if callable(value):
        return _parameters(value)
    if isinstance(value, (int, float, str, type(None))) and not name.endswith("__version__"):
        return f"is {_literal(value)} = {value.value}" if hasattr(value, "value") else f"is {value}"
    return "exists"


def _parse(parameters):
    """Those that go by position, and those that go by name. A default of None: it is required."""
    found = ast.parse(f"def f{parameters}: pass").body[0].args
    positional = [each.arg for each in found.posonlyargs + found.args]
    defaults = dict(zip_longest(positional[::-1], found.defaults[::-1]))
    defaults.update(zip((each.arg for each in found.kwonlyargs), found.kw_defaults))
    defaults = {name: each and ast.unparse(each) for name, each in defaults.items()}
    return positional, defaults, {kind for kind in ("vararg", "kwarg") if getattr(found, kind)}


def is_compatible(released, found):
    """Optional parameters and base classes may be added."""
    if released.startswith("raised as") and found.startswith("raised as"):
        return set(released.split()) <= set(found.split())
    if not (released.startswith("(") and found.startswith("(")):
        return released in ("exists", found)
    (order, defaults, stars), (new_order, new_defaults, new_stars) = map(_parse, (released, found))
    return (
        new_order[: len(order)] == order
        and stars <= new_stars
        and defaults.keys() <= new_defaults.keys()
        and all(each in (None, new_defaults[name]) for name, each in defaults.items())
        and all(each for name, each in new_defaults.items() if name not in defaults)
    )


def describe_variable(name, path):
    """Restarts the job with a path as the variable's value, which most variables must refuse."""
    hvd.shutdown()
    with environment({name: str(path)}), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            hvd.init()
        except perseus.errors.SettingsError as error:
            return "checked" if name in str(error) else str(error)
    return "unknown" if any(name in str(each.message) for each in caught) else "known"


def flags():
    """How many values each flag of perseusrun takes."""
    text = Processes([[sys.executable, "-m", "perseus.launch", "--help"]]).succeed()
    found = {}
    for line in re.findall(r"(?m)^  (-\S.*?)(?:  |$)", text):
        forms = [form.split() for form in line.split(", ")]
        found.update({form[0]: f"takes {len(forms[-1]) - 1}" for form in forms})
    return found
