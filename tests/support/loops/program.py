"""What a drawn training loop does, and in which of its steps Perseus may refuse it."""

from __future__ import annotations

import dataclasses

ZEROING_TO_NONE = ("optimizer.zero_grad()", "model.zero_grad()", "grad = None")
ZEROING_IN_PLACE = (
    "optimizer.zero_grad(set_to_none=False)",
    "model.zero_grad(set_to_none=False)",
    "grad.zero_()",
    "grad.data.zero_()",
)
ZEROING = ZEROING_TO_NONE + ZEROING_IN_PLACE

CLIPS = ("clip_grad_norm_", "clip_grad_value_")
CLAMP, CLAMP_EARLIER = "clamp through .data", "clamp through earlier references"


def _differences(fields):
    return ", ".join(
        field.name if value is True else f"{field.name}={value!r}"
        for field in dataclasses.fields(fields)
        if field.repr and (value := getattr(fields, field.name)) != field.default
    )


@dataclasses.dataclass
class Pass:
    """A forward and a backward pass. Any other action of a rank is a string."""

    kind: str = dataclasses.field(repr=False)  # "whole", "raising" (halfway) or "constant"
    batch: int = dataclasses.field(repr=False)
    checkpoints: bool = False
    uses_branch: bool = False
    overflows: bool = False

    def __str__(self):
        return f"{self.kind} pass({_differences(self)})".replace("()", "")


def runs(actions):
    """The passes that reach parameters, in one list for each stretch between two zeroings."""
    found = [[]]
    for action in actions:
        if action in ZEROING:
            found.append([])
        elif isinstance(action, Pass) and action.kind != "constant":
            found[-1].append(action)
    return found


def count_kept(actions):
    return sum(each.kind == "whole" for each in runs(actions)[-1])


@dataclasses.dataclass
class Step:
    """The fields are in the order in which they act."""

    change: str | None = None  # to the parameters, on all ranks
    zeroing: str | None = None
    actions: dict = dataclasses.field(default=None, repr=False)  # by rank, unless it has joined
    hook_edit: str | None = None  # what a hook does to `.grad` once backward has added to it
    reader: int | None = None
    collective_before_edit: bool = False
    synchronizes: bool = False
    edit: str | None = None
    adds_own_term: bool = False  # through `.data`, and another on each rank
    collective_after_edit: bool = False
    skips_synchronize: bool = False

    @property
    def has_edit(self):
        return bool(self.edit or self.adds_own_term)

    @property
    def ends_by_raising(self):
        last = (runs(actions)[-1][-1:] for actions in self.actions.values())
        return any(each.kind == "raising" for own in last for each in own)

    def has_action(self, *names):
        return any(action in names for actions in self.actions.values() for action in actions)


@dataclasses.dataclass
class Program:
    seed: int
    size: int
    variables: dict
    members: tuple  # those of the optimizer's process set
    dtype: str = "float64"
    declared_passes: int = 1
    sums: bool = False
    compression: str | None = None
    is_sharded: bool = False
    is_o2: bool = False
    scaling: str | None = None  # "GradScaler" or "scale_loss"
    momentum: float = 0.5
    sparse: str | None = None  # "gathered" or "as dense"
    is_lazy: bool = False
    has_view: bool = False
    has_branch: bool = False  # a parameter that only some passes use
    hook: str | None = None  # "on the gradient" or "after accumulation"
    hooks_before_wrapping: bool = False
    habit: str | None = None  # of editing by hand: "after the window" or "in the window"
    steps: list = dataclasses.field(default_factory=list, repr=False)

    @property
    def window(self):
        return int(self.variables.get("PERSEUS_ACCUMULATE_N_STEPS", 1))

    @property
    def replays(self):
        return "PERSEUS_OFFLINE_NEG" in self.variables

    @property
    def is_lossy(self):
        names = ("PERSEUS_DOWNSAMPLE_N_ELEMENTS", "AIAK_POWERSGD_COMPRESSION")
        return any(name in self.variables for name in names)

    @property
    def carries(self):
        """What a refusal leaves of the gradients that wait is not promised, so it ends the loop."""
        return self.window > 1 or self.is_lossy

    @property
    def joins(self):
        return len(self.steps[-1].actions) < len(self.members)

    def is_even(self, step):
        """Neither a nested backward nor an unused parameter makes a pass another one."""
        shapes = [
            [[each.kind for each in run] for run in runs(actions)]
            for actions in step.actions.values()
        ]
        return len(shapes) == len(self.members) and shapes.count(shapes[0]) == len(shapes)

    def is_complete(self, step):
        return min(map(count_kept, step.actions.values())) >= self.declared_passes

    def may_refuse(self, step):
        passes = [[p for run in runs(own) for p in run] for own in step.actions.values()]
        paths = {tuple((p.checkpoints, p.uses_branch) for p in own) for own in passes}
        # The hook then edits an edited average more often on one rank than on another.
        if step.hook_edit and step.has_action("halve") and len(paths) > 1:
            return True
        if self.is_even(step):
            return step.edit == CLAMP_EARLIER and step.ends_by_raising
        # An edit of an average that later passes add to cannot be traced back to one rank.
        if step.has_action("halve") or step.hook_edit == "halve":
            return True
        if step.synchronizes or not step.edit:
            return False
        if step.edit == CLAMP_EARLIER:
            return True
        # In the remaining cases no rank sees the final average before step().
        everyone = [runs(actions) for actions in step.actions.values()]
        if step.edit in CLIPS:
            return step.collective_after_edit
        discarded = [each for own in everyone for run in own[:-1] for each in run]
        has_read = step.reader is not None or step.has_action("read")
        has_given_way = has_read and step.collective_before_edit
        return (
            has_given_way
            or step.collective_after_edit
            or any(each.kind == "whole" for each in discarded)
        )

    def __str__(self):
        lines = [_differences(self)]
        for index, step in enumerate(self.steps):
            note = " (may be refused)" * self.may_refuse(step)
            lines.append(f"  step {index}{note}: {_differences(step)}")
            for rank in self.members:
                actions = step.actions.get(rank, ["has joined"]) or ["nothing"]
                lines.append(f"    rank {rank}: {'; '.join(map(str, actions))}")
        return "\n".join(lines)
