"""The public names of a Horovod API, found by introspection, with their parameters and defaults."""

import importlib
import inspect

import torch

MODULES = (
    "mpi_ops",
    "compression",
    "functions",
    "optimizer",
    "sync_batch_norm",
    "elastic",
    "elastic.state",
    "elastic.sampler",
)

# Beside these, `_is_a_mere_import` and `_is_an_autograd_function` exempt by rule.
EXEMPT = {
    "mpi_lib": "Horovod's compiled extension",
    "mpi_lib_v2": "the same, under the name of its file",
    "check_installed_version": "checks Horovod's build",
    "get_average_backwards_compatibility_fun": "a helper, imported from horovod.common",
    "gpu_available": "a helper, imported from horovod.common",
    "num_rank_is_power_2": "a helper, imported from horovod.common",
    "find_duplicates": "a helper of the optimizer's constructor",
}


def _is_a_mere_import(value, module):
    if inspect.ismodule(value):
        return not value.__name__.startswith(f"{module.__name__}.")
    # The package and mpi_ops also hand on what is defined elsewhere, and scripts rely on that.
    if module.__name__ in ("horovod.torch", "horovod.torch.mpi_ops"):
        return False
    return getattr(value, "__module__", None) != module.__name__


def _is_an_autograd_function(value):
    return inspect.isclass(value) and issubclass(value, torch.autograd.Function)


def _public(owner):
    return [name for name in dir(owner) if not name.startswith("_") and name not in EXEMPT]


def _default(hvd, value):
    known = {
        "required": inspect.Parameter.empty,
        "Compression.none": hvd.Compression.none,
        "global_process_set": hvd.global_process_set,
    }
    return next((name for name, each in known.items() if each is value), repr(value))


def _describe(hvd, value):
    """Keyword-only parameters are left out: they cannot break a caller."""
    if inspect.ismodule(value):
        return "module"
    if inspect.isclass(value) and (issubclass(value, Exception) or "__init__" not in vars(value)):
        return "class"
    if not callable(value):
        return value if isinstance(value, (int, float, type(None))) else "object"
    try:
        parameters = inspect.signature(value).parameters
    except ValueError:
        return "compiled"
    return [
        "*" if each.kind is each.VAR_POSITIONAL else f"{name}={_default(hvd, each.default)}"
        for name, each in parameters.items()
        if each.kind not in (each.KEYWORD_ONLY, each.VAR_KEYWORD)
    ]


def _of_module(hvd, suffix):
    module = importlib.import_module(hvd.__name__ + suffix)
    members = {name: getattr(module, name) for name in _public(module)}
    if hvd.__name__ == "horovod.torch":
        members = {
            name: value
            for name, value in members.items()
            if not (_is_a_mere_import(value, module) or _is_an_autograd_function(value))
        }
        for name in {"init", "shutdown"} & members.keys():  # which hide theirs behind *args
            members[name] = getattr(hvd.mpi_ops._basics, name)
    return {name: _describe(hvd, value) for name, value in members.items()}


def _of_object(hvd, make):
    owner = make()
    return {name: _describe(hvd, getattr(owner, name)) for name in _public(owner)}


def run(hvd, record):
    def optimizer(**options):
        plain = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=0.1)
        return hvd.DistributedOptimizer(plain, **options)

    objects = {
        "global_process_set": lambda: hvd.global_process_set,
        "ProcessSet([0])": lambda: hvd.ProcessSet([0]),
        "Compression": lambda: hvd.Compression,
        "Compression.none": lambda: hvd.Compression.none,
        "Compression.fp16": lambda: hvd.Compression.fp16,
        "compression.Compressor": lambda: hvd.compression.Compressor,
        "SyncBatchNorm(3)": lambda: hvd.SyncBatchNorm(3),
        "optimizer": optimizer,
        "optimizer with options": lambda: optimizer(
            backward_passes_per_step=3, gradient_predivide_factor=2.0, sparse_as_dense=True
        ),
        "Adasum optimizer": lambda: optimizer(op=hvd.Adasum),
    }
    for suffix in ("", *(f".{name}" for name in MODULES)):
        record(f"hvd{suffix}", _of_module, hvd, suffix)
    for name, make in objects.items():
        record(name, _of_object, hvd, make)


def accepts_the_same(owner, found, expected):
    """An optimizer's methods may pass `*args` on to those of the plain one."""
    if "optimizer" in owner.split() and isinstance(found, list) and isinstance(expected, list):
        stars = [each.index("*") for each in (found, expected) if "*" in each]
        named = slice(min(stars, default=None))
        return found[named] == expected[named]
    return found == expected
