"""What torch and the core find on this machine. Importing this module imports both."""

from __future__ import annotations

import os

import torch

from perseus import _core, settings
from perseus.check.finding import Finding, problem
from perseus.errors import SettingsError
from perseus.torch import cuda
from perseus.torch.ops import capabilities
from perseus.transport import nccl

has_usable_gpu = capabilities.cuda_built
gpu_count = torch.cuda.device_count


def _nccl_version() -> int:
    try:
        library = settings.read_one(os.environ, "nccl_library")
    except SettingsError:  # reported with the settings
        return 0
    return _core.usable_nccl_version(library, nccl.likely_paths())


def versions() -> list[Finding]:
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    driver, code = _core.usable_driver_version(), _nccl_version()
    driver_text = f"for CUDA {driver // 1000}.{driver % 1000 // 10}"
    nccl_text = f"{code // 10000}.{code // 100 % 100}.{code % 100}"
    return [
        Finding("torch", f"{torch.__version__}, built {build}"),
        Finding("CUDA driver", driver_text if driver else "none that is usable"),
        Finding("NCCL", nccl_text if code else "none that is usable"),
        Finding("CPU kernels", _core.kernel_name()),
    ]


def _shared_memory() -> Finding:
    try:
        os.close(_core.new_memory_fd())
    except (OSError, RuntimeError) as error:
        return problem("shared memory", f"unusable: {error}. Allow memfd_create in this sandbox")
    return Finding("shared memory", "usable")


def _gloo() -> Finding:
    if capabilities.gloo_built():
        return Finding("Gloo", "usable")
    return Finding("Gloo", "unusable: this torch lacks it. Only PERSEUS_TRANSPORT=gloo needs it")


def _cpu_reduce() -> Finding:
    if torch.version.cuda is None:
        text = "unusable: torch was built without CUDA. For a GPU, install a torch that has it"
    elif not cuda.has_gpu():
        text = (
            "unusable: torch sees no GPU. If there is one, check nvidia-smi, CUDA_VISIBLE_DEVICES "
            "and a container's access to it"
        )
    elif not has_usable_gpu():
        return problem("CPU-Reduce", "unusable: the NVIDIA driver is too old. Install 520 or newer")
    else:
        text = "usable"
    return Finding("CPU-Reduce", text)


def _nccl() -> Finding:
    if not has_usable_gpu():
        text = "unusable: it needs a GPU, as CPU-Reduce does"
    elif not _nccl_version():
        text = (
            "unusable: no libnccl.so.2 of 2.18 or newer loads. Install nvidia-nccl-cu12 or -cu13 "
            f"with pip, or name the file in {settings.variable_of('nccl_library')}"
        )
    else:
        text = "usable"
    return Finding("NCCL", text)


def transports() -> list[Finding]:
    return [_shared_memory(), _gloo(), _cpu_reduce(), _nccl()]
