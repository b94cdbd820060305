"""Lets Gloo swap its addresses in a store that is not torch's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import timedelta

import torch.distributed as dist

from perseus.transport.gloo import CONNECT_TIMEOUT


class AddressStore(dist.Store):
    """As much of a store as Gloo uses. `get` waits for a key, for so many seconds."""

    def __init__(
        self, put: Callable[[str, bytes], object], get: Callable[[str, float], bytes]
    ) -> None:
        super().__init__()
        self._put, self._get = put, get

    def set(self, key: str, value: bytes) -> None:  # type: ignore[override]
        self._put(key, value)

    def wait(self, keys: Sequence[str], timeout: timedelta = CONNECT_TIMEOUT) -> None:
        for key in keys:
            self._get(key, timeout.total_seconds())

    def get(self, key: str) -> bytes:
        return self._get(key, CONNECT_TIMEOUT.total_seconds())
