"""What a rank has done since its last step, and what to do if the ranks' histories differ.

A round mixes all ranks' passes into `.grad`. That stays right while all ranks add to it, edit it
alike, or zero it together. Otherwise each goes back to the sum of its own passes, which it has
kept, and the round is made again. A rank that is in `step()` by then takes the others' edits.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence
from typing import NoReturn

import torch

from perseus.errors import DivergenceError
from perseus.torch.ops import checksum, collectives, objects
from perseus.torch.ops.options import ReduceOptions
from perseus.torch.reducer.gradient import Gradient
from perseus.torch.reducer.step_state import Context
from perseus.torch.reducer.vote import Flag, Number, Vote
from perseus.transport.placement import list_ranks


@dataclasses.dataclass
class History:
    passes: int = 0
    live_passes: int = 0  # since the gradients were zeroed
    basis: int = 0  # how many rounds' results `.grad` is built on
    is_committed: bool = False  # by `synchronize()`, after which a rank has no sum of its own
    is_restorable: bool = True  # that sum lacks no edit which was made before the last round
    was_due: bool = False  # a pass has completed a window, so the program expects averages
    is_uneven: bool = False  # a round was made of different passes
    is_owed: bool = False  # the program expects the average, and has not got it
    is_misled: bool = False  # and has edited this rank's own gradients in its place
    may_differ: bool = False  # `.grad` may differ among the ranks, whatever `edit` says
    has_lost_edit: bool = False  # it was undone, and has to come from another rank
    is_late: bool = False  # this rank was in `step()` during the last round, and others were not
    # Since the last round:
    edit: int = 0  # the checksum of its result, if the program has changed that
    has_advanced: bool = False  # by a further pass
    has_looked: bool = False
    has_read: bool = False  # other than by clipping
    has_hooked_result: bool = False  # a hook has had it in place of this rank's own gradient
    additions: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def numbers(self) -> tuple[int, int, int]:
        """For the vote."""
        return self.passes % 2**24 << 24 | self.live_passes % 2**24, self.basis, self.edit

    def flags(self) -> list[Flag]:
        has_read_average = self.has_read and self.basis and not self.is_committed
        conditions = {
            Flag.MISLED: self.is_misled,
            Flag.MAY_DIFFER: self.may_differ or self.has_lost_edit,
            Flag.UNREAD: not has_read_average,
        }
        return [flag for flag, is_set in conditions.items() if is_set]

    def note_pass(self) -> None:
        self.passes, self.live_passes = self.passes + 1, self.live_passes + 1
        self.has_advanced, self.is_owed, self.has_read = True, False, False

    def note_untraceable_edit(self) -> None:
        """Of a result that a pass has added to."""
        self.is_restorable = False
        self.may_differ |= bool(self.basis)

    def note_hook(self) -> None:
        self.note_untraceable_edit()
        self.has_hooked_result = bool(self.basis) and not self.is_committed

    @property
    def can_restore_alone(self) -> bool:
        is_plain = not (self.edit or self.is_committed or self.may_differ)
        return bool(self.basis) and self.is_restorable and is_plain

    def note_round(self, has_result: bool) -> None:
        self.is_restorable = not self.basis or (self.is_restorable and not self.edit)
        self.basis += has_result
        self.edit, self.has_hooked_result = 0, False
        self.additions.clear()
        self.has_advanced = self.has_looked = self.has_read = self.is_owed = False

    def note_vote(self, vote: Vote) -> None:
        """Of a round that was made."""
        self.may_differ |= not vote.agrees_on(Number.EDIT)
        self.is_uneven |= not vote.agrees_on(Number.POSITION)
        if not vote.is_final:
            self.is_late = vote.stage is Flag.STEP

    def zeroed(self) -> History:
        return History(self.passes)

    def restored(self) -> History:
        has_lost_edit = self.has_lost_edit or bool(self.edit and not self.is_committed)
        return History(
            self.passes, self.live_passes, was_due=self.was_due, has_lost_edit=has_lost_edit
        )

    def committed(self) -> History:
        return History(basis=self.basis, is_committed=bool(self.basis))


def _refuse(context: Context, own: History, ranks: Sequence[int], what: str) -> NoReturn:
    own.passes = 0  # all ranks are here, so their next passes pair again
    shown = list_ranks([context.job.rendezvous.shown(rank) for rank in ranks])
    raise DivergenceError(
        f"{context.label}: the ranks have made different backward passes, and {shown} {what}. "
        "No weight was changed. Call optimizer.synchronize() on all ranks before you edit "
        "gradients, and declare backward_passes_per_step for passes that only accumulate"
    )


def is_in_doubt(vote: Vote, own: History) -> bool:
    """Whether to ask `must_restore`."""
    is_unusual = Flag.MAY_DIFFER in vote or not (vote.agrees_on(Number.EDIT) and all(vote.marks))
    builds_on_result = bool(own.basis) and any(vote.used)
    return (
        Flag.MISLED in vote or not vote.agrees_on(Number.BASIS) or (builds_on_result and is_unusual)
    )


def must_restore(context: Context, own: History) -> bool:
    """All ranks call this before a round. Raises on all if one process's result cannot be had."""
    name = f"{context.label}.histories"
    by_rank: dict[int, History] = objects.allgather_object(own, name, context.comm, True)
    if misled := [rank for rank, each in by_rank.items() if each.is_misled]:
        _refuse(context, own, misled, "edited gradients that could not be averaged yet")
    everyone = by_rank.values()
    # A hook runs after each addition, and edits the other ranks' parts of a result too.
    hooked = [rank for rank, each in by_rank.items() if each.has_hooked_result]
    if hooked and any(each.additions != own.additions for each in everyone):
        _refuse(context, own, hooked, "had a hook use an edited average")
    # A rank has taken a result for the last one and edited it, while another has gone on.
    is_premature = any(each.edit and not each.has_advanced for each in everyone) and any(
        each.basis and each.has_advanced and not each.edit for each in everyone
    )
    # Or it has edited a result on its way to a further pass, which others have not made.
    is_uneven = any(x.is_uneven for x in everyone) or len({x.passes for x in everyone}) > 1
    is_partial = len({each.edit for each in everyone}) > 1 and any(
        each.edit and each.has_advanced and not each.is_committed for each in everyone
    )
    has_discarded = len({each.basis for each in everyone}) > 1
    # A rank that has joined would count as zero in the earlier result too.
    would_shrink = len(by_rank) < context.comm.size and any(
        each.has_advanced and not each.is_committed for each in everyone
    )
    if not (is_premature or (is_uneven and is_partial) or has_discarded or would_shrink):
        return False

    def is_stuck(each: History) -> bool:
        if each.is_committed:
            return is_premature and bool(each.edit)
        return not each.is_restorable or bool(each.edit and each.has_advanced)

    if stuck := [rank for rank, each in by_rank.items() if each.basis and is_stuck(each)]:
        _refuse(context, own, stuck, "edited an average that later turned out not to be the last")
    return True


def reconcile(context: Context, own: History, gradients: Sequence[Gradient]) -> None:
    """All ranks call this before the update. Averages the gradients whose edits differ."""
    grads = [None if each.partial else each.grad for each in gradients]
    facts = [g is not None and (checksum.of([g]), g.dtype, g.is_sparse) for g in grads]
    told = objects.allgather_object((own, facts), f"{context.label}.edits", context.comm, True)
    givers = {rank: facts for rank, (each, facts) in told.items() if not each.is_late}
    if losers := [rank for rank, (each, _) in told.items() if each.has_lost_edit]:
        has_seen = any(told[rank][0].has_looked for rank in givers)
        if not has_seen or len(set(map(tuple, givers.values()))) > 1:
            _refuse(
                context, own, losers, "made an edit that no rank has repeated on the final average"
            )
    options = ReduceOptions(postscale=1 / len(givers))
    if own.is_committed and len(givers) == len(told):
        options = context.config.exact_options()  # as Horovod's second reduction would
    pending = []
    for index, (gradient, grad) in enumerate(zip(gradients, grads)):
        if len({facts[index] for _, facts in told.values()}) == 1:
            continue
        forms = [facts[index][1:] for facts in givers.values() if facts[index]]
        if not forms:
            gradient.assign(None)
            continue
        (dtype, is_sparse), name = forms[0], f"{context.label}.{gradient.name} after edits"
        part = torch.zeros_like(gradient.parameter, dtype=dtype)
        if grad is not None and not own.is_late:
            part.copy_(grad.detach().to_dense())
        handle = collectives.allreduce(part, name, options, in_place=True, comm=context.comm)
        pending.append((gradient, grad, is_sparse, handle))
    for gradient, grad, is_sparse, handle in pending:
        result = handle.result()
        if is_sparse or grad is None or grad.is_sparse or grad.dtype is not result.dtype:
            gradient.assign(result.to_sparse(1) if is_sparse else result)
        else:
            grad.detach().copy_(result)
