"""The model, and the parts of a program's loop that ranks and one process have in common."""

import contextlib
import math

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from support.loops.program import CLAMP, CLAMP_EARLIER, ZEROING, Pass
from support.own_passes import with_gradient

WIDTH, TOKENS = 6, 3
FIRST_SCALE = 64.0
_BULK_ROWS = 11_000  # only a gradient of 65,536 elements is scattered


def _random(seed, *shape):
    """Exact in FP16, so that O2 starts from the same numbers."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-64, 65, shape, generator=generator) / 128


class _Seeded:
    def reset_parameters(self):
        if self.in_features:
            self.weight.data.copy_(_random(1, WIDTH, WIDTH))
            self.bias.data.zero_()


class _First(_Seeded, nn.Linear):
    pass


class _LazyFirst(_Seeded, nn.LazyLinear):
    pass


class _HalfwayError(Exception):
    pass


def _fail(_):
    raise _HalfwayError


class Model(nn.Module):
    def __init__(self, program, is_sparse):
        super().__init__()
        dtype = getattr(torch, program.dtype)
        kind, sizes = (_LazyFirst, [WIDTH]) if program.is_lazy else (_First, [WIDTH, WIDTH])
        self.first, self.is_sparse = kind(*sizes, dtype=dtype), is_sparse
        shapes = {
            "table": program.sparse and (7, WIDTH),
            "position": program.has_view and (TOKENS, WIDTH),
            "shared": (WIDTH, WIDTH),
            "bulk": program.is_sharded and (_BULK_ROWS, WIDTH),
            "branch": program.has_branch and (WIDTH,),
            "head": (WIDTH, WIDTH),
        }
        for seed, (name, shape) in enumerate(shapes.items(), 2):
            value = nn.Parameter(_random(seed, *shape).to(dtype)) if shape else None
            self.register_parameter(name, value)

    def _block(self, hidden):
        return (hidden @ self.shared).tanh() + hidden

    def forward(self, spec):
        inputs, targets = 2 * _random(spec.batch, 2, 1, TOKENS, WIDTH).to(self.head.dtype)
        hidden = self.first(inputs)
        if self.table is not None:
            rows = torch.tensor([spec.batch % 7, spec.batch % 5, 0])
            hidden = hidden + nn.functional.embedding(rows, self.table, sparse=self.is_sparse)
        if self.position is not None:  # with one sample, its gradient is a view of `hidden`'s
            hidden = hidden + self.position.unsqueeze(0)
        for index in range(2):
            if spec.kind == "raising" and index == spec.batch % 2:
                hidden.register_hook(_fail)
            if spec.checkpoints:
                hidden = checkpoint(self._block, hidden, use_reentrant=True)
            else:
                hidden = self._block(hidden)
        if self.bulk is not None:  # rows from every rank's shard
            hidden = hidden + self.bulk[spec.batch % 50 :: _BULK_ROWS // TOKENS + 1]
        if spec.uses_branch:
            hidden = hidden + self.branch
        return ((hidden.tanh() @ self.head).tanh() - targets).square().sum() / 8


class Loop:
    """A subclass sets `optimizer`, and says by `scale` how the loss is scaled."""

    def __init__(self, program, is_sparse):
        self.program = program
        self.model = Model(program, is_sparse)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1, program.momentum)
        self.rank = self.step = None
        self.factor = 1.0  # the loss scale in this step

    def new_scaler(self, scale=FIRST_SCALE):
        scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        scaler.scale(torch.ones(()))  # which a rank needs to have called, also with no pass
        return scaler

    def parameters(self, but=("table",)):
        """By default those with dense gradients, since torch cannot clip the others."""
        return [each for name, each in self.model.named_parameters() if not name.startswith(but)]

    def grads(self, **which):
        return [each.grad for each in self.parameters(**which) if each.grad is not None]

    def clamp_own(self, grad):
        limit = 0.03 * (self.rank + 2) * self.factor
        return grad.clamp_(-limit, limit)

    def add_hooks(self):
        def after_accumulation(parameter):
            if self.step.hook_edit == "clamp":
                self.clamp_own(parameter.grad)
            elif self.step.hook_edit == "halve":
                parameter.grad.mul_(0.5)

        # The first layer may be lazy or replaced, and to edit a view would change other gradients.
        for parameter in self.parameters(but=("table", "first", "position")):
            if self.program.hook == "on the gradient":
                parameter.register_hook(lambda grad: self.clamp_own(grad.clone()))
            elif self.program.hook:
                parameter.register_post_accumulate_grad_hook(after_accumulation)

    def change_parameters(self, how):
        old, state = self.model.first.weight, self.optimizer.state
        if how == "convert":
            dtype = torch.float32 if old.dtype is torch.float64 else torch.float64
            self.model.to(dtype)
            for own in state.values():
                own.update({key: each.to(dtype) for key, each in own.items() if each is not None})
        elif how == "swap":
            torch.utils.swap_tensors(old, nn.Parameter(old.detach() / 2))
        elif how == "replace":
            self.model.first.weight = new = nn.Parameter(old.detach() / 2)
            group = self.optimizer.param_groups[0]["params"]
            group[[each is old for each in group].index(True)] = new
            state.pop(old, None)

    def zero(self, how):
        if "zero_grad" in how:
            owner = self.optimizer if how.startswith("optimizer") else self.model
            owner.zero_grad(set_to_none=False) if "False" in how else owner.zero_grad()
            return
        for parameter in self.model.parameters():
            if how == "grad = None":
                parameter.grad = None
            elif (grad := parameter.grad) is not None:
                # The `.data` of a sparse tensor does not share its indices.
                (grad.data if ".data" in how and not grad.is_sparse else grad).zero_()

    def act(self, action):
        """Returns False for an action that should make no difference, and leaves that undone."""
        if isinstance(action, Pass):
            is_constant = action.kind == "constant"
            loss = torch.zeros((), requires_grad=True) if is_constant else self.model(action)
            with contextlib.suppress(_HalfwayError):
                self.scale(loss * (math.inf if action.overflows else 1)).backward()
        elif action in ZEROING:
            self.zero(action)
        elif action in ("halve", "clamp own"):
            for grad in self.grads():
                grad.mul_(0.5) if action == "halve" else self.clamp_own(grad)
        else:
            return False
        return True

    def edit(self, parameters, earlier_grads=None):
        how = self.step.edit
        if how == "clip_grad_norm_":
            nn.utils.clip_grad_norm_(parameters, 0.5)
        elif how == "clip_grad_value_":
            nn.utils.clip_grad_value_([*parameters, with_gradient()], 0.1)
        elif how in (CLAMP, CLAMP_EARLIER):
            for grad in earlier_grads or self.grads():
                grad.data.clamp_(-0.1, 0.1)

    def add_term(self, rank):
        for grad in self.grads(but=("table", "branch")):
            grad.data.add_(0.1 * rank - 0.02)

    def weights(self):
        named = self.model.named_parameters()
        return {name: each.detach().double().numpy().copy() for name, each in named}
