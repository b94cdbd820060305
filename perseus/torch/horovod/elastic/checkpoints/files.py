"""One checkpoint's file: a line with the format, a line of JSON, sections, and a checksum."""

from __future__ import annotations

import functools
import itertools
import json
import os
import re
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import torch

from perseus.errors import CheckpointError
from perseus.torch.horovod.elastic.checkpoints.direct import DirectOutput

Header = dict[str, Any]

FORMAT = 1
_OWN_FIRST_LINE = b"perseus checkpoint %d\n" % FORMAT
_FIRST_LINE = re.compile(rb"perseus checkpoint ([1-9]\d{0,8})\n")
_LONGEST_FIRST_LINE, _LONGEST_HEADER = 32, 1 << 28
_CHECKSUM_BYTES = 4
_CHECKSUM_OF_A_WHOLE_FILE = 0x2144DF1C  # the CRC-32 of any bytes and their own CRC-32
_CHUNK_BYTES = 4 << 20  # what is summed is still in the cache when it is copied


class DamagedError(Exception):
    """The text completes "the file ..."."""


def write(fd: int, header: Header, pieces: Iterable[torch.Tensor]) -> None:
    """Returns once it is on the disk. `read` cuts the bytes as `header["sections"]` says."""
    start = _OWN_FIRST_LINE + f"{json.dumps(header)}\n".encode()
    file, checksum = DirectOutput(fd), 0
    for data in itertools.chain([memoryview(start)], (each.numpy().data for each in pieces)):
        for first in range(0, len(data), _CHUNK_BYTES):
            chunk = data[first : first + _CHUNK_BYTES]
            checksum = zlib.crc32(chunk, checksum)
            file.write(chunk)
    file.write(checksum.to_bytes(_CHECKSUM_BYTES, "little"))
    file.finish()


def _is_rest_of_own_format(file: BinaryIO) -> bool:
    """Whether what follows the first line was written after this format's, by its checksum."""
    checksum = zlib.crc32(_OWN_FIRST_LINE)
    for chunk in iter(functools.partial(file.read, _CHUNK_BYTES), b""):
        checksum = zlib.crc32(chunk, checksum)
    return checksum == _CHECKSUM_OF_A_WHOLE_FILE


def _read_header(file: BinaryIO) -> tuple[Header, int]:
    """With the checksum so far."""
    first = file.readline(_LONGEST_FIRST_LINE)
    found = _FIRST_LINE.fullmatch(first)
    if not found:
        raise DamagedError("does not begin as a checkpoint does")
    if int(found[1]) > FORMAT:
        if _is_rest_of_own_format(file):
            raise DamagedError("has a damaged format number")
        raise CheckpointError(
            f"it is of format {int(found[1])}, from a newer Perseus; this one reads format {FORMAT}"
        )
    second = file.readline(_LONGEST_HEADER)
    try:
        header = json.loads(second)
        if header["run"] and all(type(each) is int and each >= 0 for each in header["sections"]):
            return header, zlib.crc32(first + second)
    except (ValueError, KeyError, TypeError):
        pass
    raise DamagedError("has a damaged header")


def read_header(path: Path) -> Header:
    """It is not verified."""
    with path.open("rb") as file:
        return _read_header(file)[0]


def read(path: Path) -> tuple[Header, list[torch.Tensor]]:
    """Raises DamagedError unless all of it is as it was written. Nothing is unpickled."""
    with path.open("rb") as file:
        header, checksum = _read_header(file)
        size = os.fstat(file.fileno()).st_size
        expected = file.tell() + sum(header["sections"]) + _CHECKSUM_BYTES
        if size != expected:
            raise DamagedError(f"is torn or damaged: it has {size} bytes, and not {expected}")
        sections = [torch.empty(n, dtype=torch.uint8, device="cpu") for n in header["sections"]]
        for data in (each.numpy().data for each in sections):
            file.readinto(data)
            checksum = zlib.crc32(data, checksum)
        if file.read() != checksum.to_bytes(_CHECKSUM_BYTES, "little"):
            raise DamagedError("is damaged: its checksum does not match")
    return header, sections
