"""The usual algorithm: one allreduce, in the wire format that the settings give."""

from __future__ import annotations

from collections.abc import Sequence

from perseus.torch.reducer.algorithm import Batch, BucketAlgorithm, Member
from perseus.torch.reducer.step_state import Context


class Allreduce(BucketAlgorithm):
    is_native = True

    @classmethod
    def accepts(cls, context: Context, member: Member, members: Sequence[Member]) -> bool:
        return True

    def start(self, batch: Batch) -> None:
        self.allreduce(batch.sources, batch.targets, streams=batch.streams, places=batch.places)

    def finalize(self, batch: Batch) -> None:
        assert self.handle
        batch.bad_sources = self.handle.inputs_not_finite()
        batch.bad_targets = self.handle.outputs_not_finite()
