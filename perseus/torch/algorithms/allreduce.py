"""The usual algorithm: one allreduce, in the wire format that the settings give."""

from __future__ import annotations

from collections.abc import Sequence

from perseus.torch.reducer.algorithm import Batch, BucketAlgorithm, Member, Places, runs_of
from perseus.torch.reducer.step_state import Context


class Allreduce(BucketAlgorithm):
    is_native = True

    @classmethod
    def accepts(cls, context: Context, member: Member, members: Sequence[Member]) -> bool:
        return True

    def start(self, batch: Batch) -> None:
        places = batch.places
        # Flags and blocks are for each tensor.
        is_whole = self.gpu is not None and not (
            self.options.check_finite or self.options.block_bits
        )
        if places and is_whole and self.members[0].gradient.home is not None:
            # NCCL takes a single run where it is, with no packing.
            runs = runs_of(batch.members, batch.sources)
            addresses = [places.sources[run.start] for run in runs]
            places = Places(addresses, addresses, [sum(places.counts[run]) for run in runs])
        self.allreduce(batch.sources, batch.targets, "", batch.streams, places, batch.members)

    def finalize(self, batch: Batch) -> None:
        assert self.handle
        batch.bad_sources = self.handle.inputs_not_finite()
        batch.bad_targets = self.handle.outputs_not_finite()
