"""The reducer's account of what each `.grad` holds. It is the only code that changes a status."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Sequence

import torch

from perseus._core import ReduceOp
from perseus.torch.compat import grad_access
from perseus.torch.compat.grad_access import Access
from perseus.torch.ops import checksum
from perseus.torch.reducer import nan_check
from perseus.torch.reducer.bucket import Delivery
from perseus.torch.reducer.edits import Edits
from perseus.torch.reducer.gradient import (
    HELD,
    OWN,
    REDUCED,
    REOPENED,
    Gradient,
    PartialResult,
    grads_of,
)
from perseus.torch.reducer.history import History
from perseus.torch.reducer.policy import SyncPolicy
from perseus.torch.reducer.rounds import Rounds
from perseus.torch.reducer.step_state import Context, StepState
from perseus.torch.reducer.vote import Flag, Vote


class Ledger:
    def __init__(self, gradients: Collection[Gradient], step: StepState, keeps_own: bool) -> None:
        """`gradients` are those whose hooks the reducer has. Another ledger follows the rest."""
        self._gradients, self._step, self._keeps_own = gradients, step, keeps_own
        self.history, self.edits = History(), Edits(gradients)
        self._own: dict[Gradient, torch.Tensor | None] = {}  # the sum of this rank's own passes
        self._shares: set[Gradient] = set()  # whose `_own` began as a share of a committed result
        self.reduced_count = 0  # of the gradients, while the last round's results all stand
        self._used_shards: list[tuple[Gradient, PartialResult, int]] = []  # with the id of `.grad`

    def reset(self, gradients: Iterable[Gradient]) -> None:
        """Whatever they hold now counts as this rank's own."""
        self.reduced_count = 0
        for gradient in gradients:
            gradient.status = OWN
            gradient.result = gradient.partial = gradient.culprits = None
            if self._own:
                self._own.pop(gradient, None)
                self._shares.discard(gradient)

    def clear(self, history: History) -> None:
        """The gradients have been used, or thrown away."""
        self.reset([each for each in self._gradients if each.status is not OWN])
        self._step.drop_proposals()
        self._step.known_scale, self.history, self._used_shards = None, history, []

    def note_step(self, shared: Iterable[Gradient]) -> None:
        shards = [(each, each.partial, id(each.grad)) for each in self._gradients if each.partial]
        self.reset(shared)
        self.clear(History())
        self._used_shards = shards

    def _reopen_used_shards(self) -> None:
        """A program that does not zero its gradients after a step goes on adding to them."""
        while self._used_shards:
            gradient, partial, identity = self._used_shards.pop()
            if partial.is_shard(gradient, is_replaced=id(gradient.grad) != identity):
                partial.reopen(gradient)

    def commit(self) -> None:
        """No round will be undone any more."""
        self.history = self.history.committed()
        self._own.clear()
        self._shares.clear()

    def forget_own(self, gradient: Gradient) -> None:
        self._own.pop(gradient, None)

    def find_pinned(self, among: Iterable[Gradient] | None = None) -> set[Gradient]:
        def is_pinned(gradient: Gradient) -> bool:
            known = sum(each.result is gradient.grad for each in (gradient, *gradient.twins))
            return grad_access.is_held(gradient.parameter, known)

        gradients = list(self._gradients if among is None else among) if self._keeps_own else ()
        exist = [grad is not None for grad in grads_of(gradients)]  # which must not hold them
        return set(filter(is_pinned, itertools.compress(gradients, exist)))

    def review(self, is_voting: bool) -> bool:
        """Takes account of the program's edits. Returns False if it has zeroed all gradients."""
        self._reopen_used_shards()
        edits, history = self.edits, self.history
        history.has_looked |= bool(edits.accesses - {Access.DROP})
        history.has_read |= Access.OTHER in edits.accesses
        is_changed = edits.change_values()
        if not (is_changed or Access.DROP in edits.accesses):
            return True
        is_zeroed = edits.may_zero()
        # After `synchronize()` that is an edit like any other, as on Horovod.
        if is_zeroed and not (is_voting and history.is_committed):
            return False
        for gradient in self._gradients:
            if is_zeroed or gradient.grad is None:
                gradient.held.propose(None)
                gradient.residual.propose(None)
            elif gradient.partial and gradient.grad is not gradient.result:
                if not gradient.partial.is_shard(gradient, is_replaced=False):
                    raise RuntimeError(
                        f"the gradient of {gradient.name!r} was replaced when this rank had only "
                        "its shard of it. With a ShardedOptimizer, call optimizer.synchronize() "
                        "before that"
                    )
                gradient.result = gradient.grad
        history.is_misled |= history.is_owed and is_changed
        if history.has_advanced:
            history.note_untraceable_edit()
        elif history.basis and self._keeps_own:
            whole = (
                each for each in self._gradients if each.status is REDUCED and not each.partial
            )
            history.edit = checksum.of(g.grad for g in sorted(whole, key=lambda g: g.name)) | 1
        self.edits = Edits(self._gradients)
        return True

    def doubt_clip(self) -> None:
        """After uneven passes, one that only measures the norm must not count as an edit."""
        if self.history.is_uneven and not self.edits.accesses:
            self.edits.verify_clips()

    def review_shared(self, gradients: Iterable[Gradient]) -> None:
        """Another optimizer may have reduced them, and this one has not seen what came after."""
        for gradient in gradients:
            if gradient.status is not OWN:
                self.history.may_differ = True
                self.reset([] if gradient.grad is gradient.result else [gradient])

    @property
    def is_blank(self) -> bool:
        """Whether a pass can add to the gradients with nothing to note or to undo first."""
        return not (self.history.passes or self._used_shards)

    def is_settled(self) -> bool:
        is_edited = self.history.edit or self.history.may_differ
        return not (is_edited or any(each.is_dirty for each in self._gradients))

    def gather(self, rounds: Rounds) -> None:
        """All ranks call this. Makes the results whole of which each rank has a shard."""
        gradients = [each for each in rounds.planned if each.partial]
        if gradients and gradients[0].partial:
            gradients[0].partial.gather(gradients)
        for gradient in gradients:
            for each in (gradient, *gradient.twins):
                each.partial = None

    def reopen(self, gradient: Gradient, policy: SyncPolicy) -> None:
        """Turns a result into this rank's share of it, so that it can be reduced again."""
        self.reduced_count = 0
        if gradient.status is HELD or gradient.grad is None:
            gradient.status, gradient.partial = OWN, None
        elif gradient.status is REDUCED:
            config = policy.context.config
            if gradient.partial:
                gradient.partial.reopen(gradient)
            elif config.op == ReduceOp.SUM and not config.average:
                gradient.change("div", policy.context.comm.size)
            if policy.window > 1 and not policy.holds:
                gradient.change("mul", policy.window)
            if (own := self._own.get(gradient)) is not None:
                self._own[gradient] = own.clone()  # its bucket may use that memory again
            gradient.status, gradient.partial = REOPENED, None

    def add(self, gradient: Gradient, addend: torch.Tensor) -> None:
        """Autograd is about to add this to `.grad`."""
        if gradient.status is REOPENED:
            self.history.additions[gradient.name] += 1
        if gradient in self._own:
            own, addend = self._own[gradient], addend.detach()
            first, second = (own, addend) if addend.is_sparse else (addend, own)
            self._own[gradient] = addend.clone() if own is None else (first + second).to(own.dtype)  # type: ignore[operator]

    def restore(self, policy: SyncPolicy) -> None:
        """Undoes the rounds since the last commit."""
        for gradient in self._gradients:
            if gradient in self._own:
                own, grad = self._own[gradient], gradient.grad
                if own is None or grad is None or own.is_sparse or grad.is_sparse:
                    gradient.assign(own if own is None else own.clone())  # it may be a bucket's
                else:
                    grad.detach().copy_(own)
                is_share = gradient in self._shares
                self.reset([gradient])
                gradient.status = REOPENED if is_share else OWN
            elif gradient.status is REDUCED:
                self.reopen(gradient, policy)
        self.history = self.history.restored()

    def make_round(self, rounds: Rounds, vote: Vote, pinned: Collection[Gradient]) -> None:
        """All ranks call this, once they have voted for it."""
        context, policy = rounds.context, rounds.policy
        used = list(itertools.compress(rounds.planned, vote.used))
        if not used:
            return
        if policy.holds:
            self._note_held(context, used, *policy.hold(used))
        else:
            for gradient in [each for each in used if each.status is REDUCED]:
                self.reopen(gradient, policy)
            self._note_reduced(context, rounds.reduce(used, None if vote.is_final else pinned))
            if Flag.STEP in vote and not vote.is_final:  # a shard could not take another's edits
                self.gather(rounds)
            rounds.after_round()
        self.history.note_vote(vote)
        context.job.comms.arranged_without_some |= bool(context.job.settings.residual_variables)

    def _note_reduced(self, context: Context, deliveries: Sequence[Delivery]) -> None:
        bad_sources, bad_results, keeps = [], [], self._keeps_own and not self.history.is_committed
        self.reduced_count = sum(len(each.gradients) for each in deliveries)
        for batch, gradients, results, owns in deliveries:
            bad_sources += [gradients[index] for index in batch.bad_sources]
            bad_results += [gradients[index] for index in batch.bad_targets]
            if keeps:
                self._keep_own(gradients, owns)
            for gradient, result in zip(gradients, results):
                gradient.status, gradient.result, gradient.partial = REDUCED, result, batch.partial
        self._note_culprits(context, bad_sources, bad_results)
        for gradient in [x for each in deliveries for x in each.gradients if x.twins]:
            for twin in gradient.twins:
                twin.status, twin.result = REDUCED, gradient.result
                twin.partial, twin.culprits = gradient.partial, gradient.culprits
        self.history.note_round(True)

    def _keep_own(self, gradients: Sequence[Gradient], owns: Sequence[torch.Tensor | None]) -> None:
        reopened = [each for each in gradients if each.status is REOPENED]
        earlier = {each: self._own[each] for each in reopened if each in self._own}
        self._shares.update(each for each in reopened if each not in earlier)
        self._own.update(zip(gradients, owns))
        self._own.update(earlier)

    def _note_held(
        self, context: Context, used: Sequence[Gradient], own: Collection[int], bad: Collection[int]
    ) -> None:
        """A gradient that is not finite on one rank becomes so on all, as in a reduction."""
        for index, gradient in enumerate(used):
            if index in bad:
                self._own.setdefault(gradient, gradient.grad)
                gradient.assign(nan_check.spoiled_like(gradient))
                gradient.status = REDUCED
            elif gradient.is_dirty:
                gradient.status = HELD
        self._note_culprits(context, [used[i] for i in own], [used[i] for i in sorted(bad)])
        self.history.note_round(bool(bad))

    def _note_culprits(
        self, context: Context, bad_sources: Sequence[Gradient], bad_results: Sequence[Gradient]
    ) -> None:
        culprits = {}
        if bad_results and context.job.settings.nan_check:
            culprits = nan_check.find_culprits(context, [each.name for each in bad_sources])
        for gradient in bad_results:
            ranks = culprits.get(gradient.name, set())
            # Or else an earlier round of this step has spread it to all.
            if gradient.culprits is None or 0 < len(ranks) < context.comm.size:
                gradient.culprits = ranks
