"""The helpers of `horovod.common.util`. `verbose` is accepted and has no effect."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from perseus.torch.ops import capabilities

_Item = TypeVar("_Item")

_VERSION = re.compile(r"v?(?P<release>\d+(\.\d+)*)(?P<early>[-_.]?(a|b|c|rc|pre|dev))?", re.I)


def extension_available(ext_base_name: str, verbose: bool = False) -> bool:
    """Whether `horovod.<ext_base_name>` exists."""
    return ext_base_name == "torch"


def check_extension(ext_name: str, ext_env_var: str, pkg_path: object, *args: object) -> None:
    """Raises ImportError for any but "horovod.torch". The rest describes Horovod's own build."""
    if not extension_available(ext_name.removeprefix("horovod.")):
        raise ImportError(f"{ext_name} is not available: Perseus serves only PyTorch")


def gpu_available(ext_base_name: str, verbose: bool = False) -> bool:
    return extension_available(ext_base_name) and capabilities.cuda_built()


def mpi_built(verbose: bool = False) -> bool:
    return capabilities.mpi_built()


def gloo_built(verbose: bool = False) -> bool:
    return capabilities.gloo_built()


def nccl_built(verbose: bool = False) -> int:
    return capabilities.nccl_built()


def ddl_built(verbose: bool = False) -> bool:
    return capabilities.ddl_built()


def ccl_built(verbose: bool = False) -> bool:
    return capabilities.ccl_built()


@contextlib.contextmanager
def env(**kwargs: str | None) -> Iterator[None]:
    """Sets environment variables for the length of a block. None leaves one as it is."""
    changes = {name: text for name, text in kwargs.items() if text is not None}
    before = {name: os.environ[name] for name in changes if name in os.environ}
    try:
        os.environ.update(changes)
        yield
    finally:
        for name in changes.keys() - before.keys():
            os.environ.pop(name, None)
        os.environ.update(before)


def num_rank_is_power_2(num_rank: int) -> bool:
    return num_rank > 0 and f"{num_rank:b}".count("1") == 1


def split_list(l: Sequence[_Item], n: int) -> list[Sequence[_Item]]:  # noqa: E741
    """`n` consecutive slices whose lengths differ by one at most, the longer ones first."""
    slices, start = [], 0
    for remaining in range(n, 0, -1):
        length = (len(l) - start + remaining - 1) // remaining
        slices.append(l[start : start + length])
        start += length
    return slices


def is_iterable(x: Any) -> bool:
    with contextlib.suppress(TypeError):
        iter(x)
        return True
    return False


def is_version_greater_equal_than(ver: str, target: str) -> bool:
    """`target` is major.minor.patch. A pre-release, such as 2.1.0rc1, comes before its release."""
    if not isinstance(target, str) or target.count(".") != 2:
        raise ValueError(f"target is {target!r}; it must be a string such as '2.1.0'")
    return _place_in_order(ver) >= _place_in_order(target)


def _place_in_order(version: str) -> tuple[list[int], bool]:
    match = _VERSION.match(version) if isinstance(version, str) else None
    if not match:
        raise ValueError(f"{version!r} is not a version string such as '2.1.0'")
    release = [int(number) for number in match["release"].split(".")]
    while release[-1:] == [0]:  # 2.1 is 2.1.0
        release.pop()
    return release, not match["early"]
