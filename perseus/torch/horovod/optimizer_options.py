"""A distributed optimizer's options, in Horovod's terms."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from perseus.settings import Wire
from perseus.torch.horovod import reduce_ops
from perseus.torch.horovod.compression import Compression
from perseus.torch.horovod.process_sets import ProcessSet, global_process_set, listing_of
from perseus.torch.reducer.config import ReducerConfig
from perseus.torch.sync.adasum import Adasum


@dataclasses.dataclass(frozen=True)
class Options:
    op: int
    predivide: float
    compression: Any
    sparse_as_dense: bool
    ranks: tuple[int, ...] | None
    shards: bool = False

    def config(self) -> ReducerConfig:
        """Raises ValueError for a bad one."""
        op, average = reduce_ops.in_core(self.op)
        if not 0 < self.predivide < math.inf:
            raise ValueError(f"gradient_predivide_factor is {self.predivide}, not above 0")
        is_adasum = self.op == reduce_ops.Adasum
        is_native = self.compression is Compression.fp16 and not is_adasum
        return ReducerConfig(
            op,
            average,
            self.predivide if average else 1.0,
            Wire.FP16 if is_native else None,
            None if is_native or self.compression is Compression.none else self.compression,
            self.sparse_as_dense,
            self.ranks,
            Adasum.name if is_adasum else None,
            self.shards,
        )


def ranks_of(process_set: ProcessSet) -> tuple[int, ...] | None:
    return None if process_set is global_process_set else listing_of(process_set).ranks
