"""Adasum in an optimizer: each rank steps with its own gradients, and the changes are combined."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from perseus._core import Kind
from perseus.runtime.communicators import Communicator
from perseus.settings import Settings, variable_of
from perseus.torch.ops import adasum, collectives, handles
from perseus.torch.reducer.config import ReducerConfig
from perseus.torch.reducer.gradient import Gradient
from perseus.torch.reducer.policy import SyncPolicy


class Adasum(SyncPolicy):
    name = "Adasum"
    reduces_gradients = False

    @classmethod
    def conflict(cls, settings: Settings, config: ReducerConfig) -> str | None:
        refused = settings.residual_variables + [variable_of("replays")] * settings.replays
        reason = "cannot go with op=Adasum, under which gradients stay on their rank"
        return f"{refused[0]} {reason}" if refused else None

    @contextlib.contextmanager
    def updating(self, gradients: Sequence[Gradient]) -> Iterator[None]:
        """If the step fails on any rank, all ranks raise and keep their old weights."""
        comm, compressor = self.context.comm, self.context.config.compressor
        name, options = f"{self.context.label}.updates", adasum.options(1, 1, comm)
        trained = [g for g in gradients if g.parameter.requires_grad or g.grad is not None]
        weights = [each.parameter.detach() for each in sorted(trained, key=lambda each: each.name)]
        before = [each.clone() for each in weights]
        try:
            with handles.refusing(Kind.ALLREDUCE, name, comm):
                yield
                changes = [now.sub_(old) for now, old in zip(weights, before)]
                sent = [compressor.compress(x) if compressor else (x, None) for x in changes]

            def start(members: Communicator) -> list[handles.Handle]:
                return [
                    collectives.allreduce(x, None, options, True, comm=members) for x, _ in sent
                ]

            combined = handles.group(Kind.ALLREDUCE, name, start, comm, wait=True).result()
            for old, change, (_, ctx) in zip(before, combined, sent):
                old.add_(compressor.decompress(change, ctx) if compressor else change)
        finally:
            for now, old in zip(weights, before):
                now.copy_(old)
