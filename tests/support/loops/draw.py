"""Draws a program from a seed. It leaves out what the docs refuse, or promise no result for."""

import random

import torch

from support.loops.program import (
    CLAMP,
    CLAMP_EARLIER,
    CLIPS,
    ZEROING,
    ZEROING_IN_PLACE,
    ZEROING_TO_NONE,
    Pass,
    Program,
    Step,
    count_kept,
    runs,
)

# Old torch has neither a GradScaler nor FP16 products on the host.
_HAS_AMP = hasattr(torch.amp, "GradScaler")
_CHANGES = ["convert", "replace", *["swap"] * hasattr(torch.utils, "swap_tensors")]


def _job(size, buckets, **variables):
    return size, {
        "PERSEUS_REPLICA_CHECK": "raise",
        "PERSEUS_ALLREDUCE_FUSION": str(buckets),
        **variables,
    }


# A seed's remainder chooses its job.
JOBS = [
    *(_job(size, buckets) for size in (2, 3) for buckets in (0, 2, 4, 128)),
    *(_job(size, 3, PERSEUS_ACCUMULATE_N_STEPS="2") for size in (2, 3)),
    _job(3, 3, PERSEUS_OFFLINE_NEG="1"),
    _job(2, 3, PERSEUS_DOWNSAMPLE_N_ELEMENTS="2"),
    _job(2, 3, AIAK_POWERSGD_COMPRESSION="1", AIAK_START_COMPRESS_ITER="1"),
]


class _Dice(random.Random):
    def chance(self, probability):
        return self.random() < probability

    def maybe(self, probability, *choices):
        return self.choice(choices) if self.chance(probability) else None

    def insert(self, actions, action):
        actions.insert(self.randint(0, len(actions)), action)


def draw(seed):
    dice, (size, variables) = _Dice(seed), JOBS[seed % len(JOBS)]
    members = dice.sample(range(size), 2 if dice.chance(0.2) else size)
    program = Program(seed, size, variables, tuple(sorted(members)))
    _draw_options(dice, program)
    ranks_of_steps = _draw_ranks_of_steps(dice, program)
    # A skipped step would move the end of a window, at which ranks join.
    may_skip = program.window == 1 or (
        len(ranks_of_steps[-1]) == len(members) and not program.is_o2
    )
    for index, ranks in enumerate(ranks_of_steps):
        step = Step(zeroing=dice.choice(ZEROING) if dice.chance(0.4) else ZEROING[0])
        _draw_passes(dice, program, step, ranks, is_first=index == 0)
        if program.scaling and may_skip and dice.chance(0.25):
            actions = [action for own in step.actions.values() for action in own]
            dice.choice([each for each in actions if isinstance(each, Pass)]).overflows = True
        _draw_edits_between(dice, program, step)
        _draw_ending(dice, program, step, is_first=index == 0)
        _draw_disturbances(dice, program, step, is_first=index == 0)
        program.steps.append(step)
    if dice.chance(0.01):
        dice.insert(dice.choice(list(dice.choice(program.steps).actions.values())), "be busy")
    # Momentum tells an unused parameter's None from zeros, of which each rank may have another.
    if program.has_branch and any(
        step.zeroing in ZEROING_IN_PLACE or step.has_action(*ZEROING_IN_PLACE)
        for step in program.steps
    ):
        program.momentum = 0
    return program


def _draw_options(dice, program):
    program.declared_passes = dice.choice([1, 1, 1, 2, 3])
    program.sums = dice.chance(0.15)
    program.is_sharded = dice.chance(0.15)
    program.is_o2 = dice.chance(0.12) and _HAS_AMP and not program.is_lossy
    if program.is_o2:
        program.scaling = dice.choice(["GradScaler", "scale_loss"])
    elif dice.chance(0.3) and _HAS_AMP:
        program.scaling = "GradScaler"
    if not program.carries:
        program.compression = dice.maybe(0.2, "fp16", "own")
    if dice.chance(0.3) or program.is_o2 or program.compression == "fp16":
        program.dtype = "float32"
    if not (program.is_sharded or program.is_o2):
        program.is_lazy = dice.chance(0.12)
        program.sparse = None if program.compression else dice.maybe(0.2, "gathered", "as dense")
    program.has_view = dice.chance(0.4)
    program.has_branch = dice.chance(0.3) and not (program.replays or program.is_lossy)
    program.hook = dice.maybe(0.3, "on the gradient", "after accumulation", "after accumulation")
    program.hooks_before_wrapping = bool(program.hook) and dice.chance(0.5)
    if program.declared_passes > 1 and not (program.carries or program.is_sharded):
        program.habit = dice.maybe(0.6, "after the window", "in the window")


def _draw_ranks_of_steps(dice, program):
    count = 6 if program.replays else dice.randint(2, 4 // program.window + program.window - 1)
    ends = dict.fromkeys(program.members, count)
    if dice.chance(0.2) and not (program.is_sharded or program.replays or program.is_lossy):
        for rank in dice.sample(program.members, len(program.members) - 1):
            ends[rank] = dice.randint(1, count)
    windows = [[rank for rank in ends if index < ends[rank]] for index in range(count)]
    return [ranks for ranks in windows for _ in range(program.window)]


def _draw_shape(dice, program):
    """The kinds of one rank's passes, and where it zeroes."""
    usual = ["whole"] * program.declared_passes
    before = [[*dice.choice([usual, ["whole"], ["whole"] * 2, ["raising"]]), "zero", *usual]]
    if program.is_lossy:  # for which a calm run needs the same passes kept
        return dice.choice([usual, *before])
    fewer = [usual[1:], [], [*usual[1:], "constant"]]
    after = [[*usual, "zero"], [*usual[1:], "raising", "zero"]]
    raising = [[*usual[1:], "raising"], ["raising", *usual], [*usual, "raising"]]
    more = [[*usual, "whole"], [*usual, "whole", "whole"]]
    return dice.choice(dice.choice([[usual], more, fewer, fewer, before, after, raising]))


def _draw_passes(dice, program, step, ranks, is_first):
    ways = ZEROING
    # To zero in place is also an edit, which accumulation ignores, and which breaks the habit.
    if program.window > 1 or program.habit == "after the window":
        ways = ZEROING_TO_NONE

    def action(kind):
        if kind == "zero":
            return dice.choice(ways)
        checkpoints = dice.chance(0.15) and not program.replays
        uses_branch = program.has_branch and dice.chance(0.4)
        return Pass(kind, dice.getrandbits(31), checkpoints, uses_branch)

    is_calm = program.replays or (is_first and (program.is_lazy or program.habit))
    # GradScaler fails where there is no gradient, and inside a window each rank has only its own.
    enough = all if program.window > 1 and program.scaling else any
    while not (step.actions and enough(map(count_kept, step.actions.values()))):
        common = ["whole"] * program.declared_passes
        if dice.chance(0.3) and not is_calm:
            common = _draw_shape(dice, program)
        odd = dice.sample(ranks, 0 if is_calm or dice.chance(0.4) else dice.randint(1, len(ranks)))
        step.actions = {
            rank: list(map(action, _draw_shape(dice, program) if rank in odd else common))
            for rank in ranks
        }


def _draw_edits_between(dice, program, step):
    """An edit that may meet an earlier average is linear, so that one process has a result."""
    everyone = [runs(actions) for actions in step.actions.values()]
    is_own = all(
        max(map(len, own)) <= 1 or sum(map(len, own)) <= program.declared_passes for own in everyone
    )
    may_edit_average = not (program.carries or program.is_sharded)
    if program.hook == "after accumulation":
        step.hook_edit = "clamp" if is_own else "halve" if may_edit_average else None
    if program.habit == "in the window" and is_own:
        edit = "clamp own"
    elif program.declared_passes == 1 and may_edit_average and dice.chance(0.2):
        edit = "halve"
    else:
        return
    for actions in step.actions.values():
        for each in (each for run in runs(actions) for each in run[1:]):
            actions.insert(actions.index(each), edit)


def _draw_ending(dice, program, step, is_first):
    step.edit = dice.maybe(0.65, CLIPS[0], CLAMP, *CLIPS[: 1 if program.window > 1 else 2], CLAMP)
    step.synchronizes = dice.chance(0.25)
    is_predictable = program.is_complete(step) or program.habit == "after the window"
    if is_first and program.habit == "after the window":
        step.edit, step.synchronizes = CLAMP, False
    elif step.edit == CLAMP and (program.is_sharded or not is_predictable):
        step.synchronizes = True
    elif (
        step.edit == CLAMP
        and dice.chance(0.15)
        and program.declared_passes == 1
        and not (program.carries or program.is_o2 or program.sparse)
        and not (is_first and program.is_lazy)
        and not step.has_action(*ZEROING_TO_NONE)
    ):
        step.edit, step.zeroing = CLAMP_EARLIER, dice.choice(ZEROING_IN_PLACE)
    # Each rank needs the average at hand, to add its own term to it.
    has_average = program.is_even(step) and program.is_complete(step) and not program.is_sharded
    step.adds_own_term = (
        dice.chance(0.2)
        and (step.synchronizes or has_average)
        and len(step.actions) == len(program.members)
        and not (program.sums or program.is_lossy)
    )
    step.skips_synchronize = step.synchronizes and not step.adds_own_term and dice.chance(0.5)
    step.collective_before_edit = dice.chance(0.08)
    step.collective_after_edit = dice.chance(0.08)


def _draw_disturbances(dice, program, step, is_first):
    """Apart from a change of the parameters, none of these may alter the result."""
    is_plain = not (program.is_sharded or program.is_o2)
    if is_plain and not (is_first or program.carries or program.replays):
        step.change = dice.maybe(0.15, *_CHANGES)
    step.reader = dice.maybe(0.2, *step.actions)
    for actions in step.actions.values():
        if dice.chance(0.05):
            dice.insert(actions, "nap")
        if dice.chance(0.08):
            dice.insert(actions, "autograd.grad")
        if dice.chance(0.08) and (program.declared_passes == 1 or program.habit == "in the window"):
            dice.insert(actions, "read")
        if dice.chance(0.03):
            dice.insert(actions, "build an optimizer")
        if dice.chance(0.03) and is_plain and not (is_first and program.is_lazy):
            dice.insert(actions, "copy the optimizer")
