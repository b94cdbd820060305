"""Describes the machine. The check reads the number of GPUs from this.

It runs beside the build, and so also reads torch's large libraries into the page cache.
"""

from __future__ import annotations

import importlib
import os
import platform
import shutil
import sys

import torch


def main() -> None:
    importlib.import_module("torch._dynamo")  # as every optimizer does
    print(
        f"Python {platform.python_version()}; torch {torch.__version__};",
        f"{len(os.sched_getaffinity(0))} cores;",
        f"{shutil.disk_usage('/dev/shm').free >> 20} MiB free in /dev/shm",
    )
    if given := [f"{name}={text}" for name, text in os.environ.items() if name.startswith("NCCL_")]:
        print(*sorted(given))
    if not os.environ.get("TEST_REAL_GPU"):
        return print("GPUs: 0, as the stand-in takes their place")
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU. --stand-in runs the check without one")
    ones = torch.ones(64, 64, device="cuda")
    if (ones @ ones).mean().item() != 64:
        sys.exit("torch's own matrix product is wrong on this GPU")
    print(
        f"GPUs: {torch.cuda.device_count()} x {torch.cuda.get_device_name()};",
        f"NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}",
    )


if __name__ == "__main__":
    main()
