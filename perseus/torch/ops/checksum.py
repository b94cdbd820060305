"""A checksum of tensors' bits. It is the same on every rank, whatever their order in memory."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from perseus import _core
from perseus.torch import cuda
from perseus.torch.compat import names

_ROW_BYTES = 4096
_MOST_BYTES_JOINED = 32 << 20


def of(tensors: Iterable[torch.Tensor | None]) -> int:
    """Of 62 bits."""
    on_host: list[torch.Tensor] = []
    on_gpu: list[torch.Tensor] = []
    for tensor in tensors:
        if tensor is None:
            on_host.append(torch.empty(0, device="cpu"))
        elif tensor.is_sparse:
            on_host += [each(tensor.detach()).cpu() for each in (names.indices, names.values)]
        else:
            (on_host if cuda.device_of(tensor) is None else on_gpu).append(tensor)
    on_host = list(map(_plain, on_host))
    if on_gpu:
        on_host.append(torch.cat(_row_sums(on_gpu)).cpu())
    return _core.checksum([each.data_ptr() for each in on_host], [each.nbytes for each in on_host])


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """Autograd has gradients of zero with no memory."""
    return tensor.contiguous() if tensor.data_ptr() else torch.zeros_like(tensor).contiguous()


def _row_sums(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Small tensors are joined first, since a launch costs more than copying one."""
    sums, joined, size = [], [], 0
    for index, tensor in enumerate(tensors, 1):
        plain = _plain(tensor.detach().resolve_conj())
        joined.append(plain.as_strided((plain.numel(),), (1,)).view(torch.uint8))
        size += tensor.nbytes
        if size >= _MOST_BYTES_JOINED or index == len(tensors):
            padding = joined[0].new_zeros(-size % _ROW_BYTES)
            words = torch.cat([*joined, padding]).view(torch.int32).view(-1, _ROW_BYTES // 4)
            sums += [words.sum(1), words.sum(0)]  # together they depend on a word's place
            joined, size = [], 0
    return sums
