"""Gradients reach Perseus a DDP bucket at a time. On a CPU, backward is slow enough that waiting
for 25 MiB of them leaves the network idle for a tenth of a step.
"""

from __future__ import annotations

from typing import Any

from perseus.torch.compat.distributed import DdpModel

_DDPS_DEFAULT = 25 << 20
_SMALLEST = 2 << 20
_MOST_BUCKETS = 64


def shrink(ddp: Any) -> bool:
    """Returns whether it did. A size that the user chose stands."""
    is_default = getattr(ddp, "bucket_bytes_cap_default", True)
    if ddp.device_type != "cpu" or not is_default or ddp.bucket_bytes_cap != _DDPS_DEFAULT:
        return False
    total = sum(each.nbytes for each in ddp.module.parameters() if each.requires_grad)
    DdpModel(ddp).renew_buckets(min(max(total // _MOST_BUCKETS, _SMALLEST), _DDPS_DEFAULT))
    return True
