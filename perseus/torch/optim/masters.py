"""FP32 copies of 16-bit weights, and the way of the gradients to them."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from perseus import log
from perseus.torch.compat import autograd, grad_access
from perseus.torch.ops import collectives
from perseus.torch.ops.options import MAXIMUM
from perseus.torch.optim import extensions, grad_scaling
from perseus.torch.optim.extensions import OptimizerExtension, Order, parameters_of
from perseus.torch.optim.scales import Scales
from perseus.torch.reducer.gradient import are_zero, elements, extremes
from perseus.torch.reducer.step_state import Context

Tensor = torch.Tensor

HALVES = (torch.float16, torch.bfloat16)
# Not fused SGD, whose momentum is garbage if its first step is skipped.
_SKIP_WHEN_FUSED = (torch.optim.Adam, torch.optim.AdamW)


class Masters(OptimizerExtension):
    order = Order.MASTER_WEIGHTS

    def __init__(self, plain: Any, scales: Scales) -> None:
        # Made at a parameter's first use. By then all ranks have the same 16-bit weights.
        self.weights: dict[Tensor, Tensor] = {}
        self.scales = scales
        self._plain = plain
        self._own_scale = 1.0  # by which `scale_loss` has multiplied the present gradients
        self._losses: dict[tuple[Scales, int], None] = {}  # of this step, until it is inspected
        self._has_overflowed = False
        self.unread_overflow: Tensor | None = None  # in its place, as `found_inf` for the update
        self._is_overflow_watched = True  # by the reducer, which then has to be told
        self._has_stepped = False  # since the last addition to a gradient
        self._widened: list[Tensor] | None = None
        self._has_seen_scaler = False

    def state(self) -> list[MutableMapping[Tensor, Any]]:
        return [self.weights]

    def like(self, parameter: Tensor) -> Tensor:
        """It has a master's shape, type and device, and no memory."""
        if parameter.dtype not in HALVES:
            return parameter
        return parameter.new_empty((), dtype=torch.float32).expand(parameter.shape)

    def load(self, weights: Mapping[Tensor, Tensor] | None, scales: Any) -> None:
        if weights is not None:
            self.weights = {
                parameter: torch.empty_like(parameter, dtype=torch.float32).copy_(weight)
                for parameter, weight in weights.items()
            }
        self.scales.load_state_dict(scales or ())

    def stand_in(self, parameter: Tensor, own: Tensor) -> Tensor:
        """`own` is the part of the parameter that this rank updates."""
        if parameter.dtype not in HALVES:
            return own
        master = self.weights.get(parameter)
        if master is None or master.device != own.device:
            master = self.weights[parameter] = own.float()
        else:  # the program may have loaded or clamped weights
            torch.where(master.to(own.dtype) == own, master, own, out=master)
        return master

    def _grads(self) -> list[Tensor]:
        return [each.grad for each in parameters_of(self._plain) if each.grad is not None]

    def watch_parameters(self) -> None:
        """The loss may have been scaled through another optimizer."""
        before_addition = weakref.WeakMethod(self._before_addition)
        for parameter in (each for each in parameters_of(self._plain) if not is_lazy(each)):
            autograd.ParameterHook(parameter, lambda _: (before_addition() or type(None))())
        autograd.install()

    def _before_addition(self) -> None:
        backward = autograd.current()
        if not (backward and backward.accumulates):
            return
        scale = backward.loss_scale if backward.scaled_by else 1.0
        if scale != self._own_scale:
            grads = [x for x in map(grad_access.get, parameters_of(self._plain)) if x is not None]
            # Within a step the reducer must see this edit, unless it changes nothing.
            if not self._has_stepped:
                grads = [] if are_zero(grads) else self._grads()
            for grad in grads:
                grad.detach().mul_(scale / self._own_scale)
        self._own_scale, self._has_stepped = scale, False
        self._has_overflowed, self.unread_overflow = False, None
        if backward.scaled_by:
            self._losses[backward.scaled_by] = None

    def after_reduction(self, context: Context) -> None:
        """A rank that has made no backward pass has got the others' scaled gradients."""
        name, comm = f"{context.label}.scale", context.comm
        self._is_overflow_watched = context.job.settings.checks_finite
        uses = [(self.scales, each) in self._losses for each in range(len(self.scales))]
        told = torch.tensor(
            [self._own_scale * bool(self._losses), *uses], dtype=torch.float64, device="cpu"
        )
        collectives.allreduce(told, name, MAXIMUM, in_place=True, wait=True, comm=comm)
        scale, *uses = told.tolist()
        self._own_scale = scale or self._own_scale
        self._losses.update(
            {(self.scales, each): None for each, is_used in enumerate(uses) if is_used}
        )

    def skips_update(self) -> bool:
        """Once gradients are reduced, so that all ranks find the same."""
        if self._losses:
            grads = [elements(each) for each in self._grads()]
            ends = [end.float() for each in grads if each.numel() for end in extremes(each)]
            self._has_overflowed, self.unread_overflow = False, None
            if ends:
                overflow = ~torch.stack([e.to(ends[0].device) for e in ends]).isfinite().all()
                if self._can_skip_unread() and len({end.device for end in ends}) == 1:
                    self.unread_overflow = overflow.float()
                else:
                    self._has_overflowed = bool(overflow)
            for scales, loss_id in self._losses:
                scales.note_step(loss_id, self._has_overflowed)
            self._losses.clear()
            self._has_seen_scaler = True
        return self._has_overflowed

    def _can_skip_unread(self) -> bool:
        """A fused update skips by itself, so the host need not wait for the GPU to find out."""
        return (
            not self._is_overflow_watched
            and all(scales.is_static for scales, _ in self._losses)
            and type(self._plain) in _SKIP_WHEN_FUSED
            and all(group.get("fused") for group in self._plain.param_groups)
        )

    def widen(self) -> None:
        """For a program that clips with no GradScaler."""
        if self._widened is None:
            extensions.of(self._plain).before_inspection(None)
            with extensions.of(self._plain).unscaling():
                pass

    @contextlib.contextmanager
    def unscaling(self) -> Iterator[None]:
        """Makes the model's own gradients FP32, in which they can be unscaled and clipped."""
        self.skips_update()
        self._widened = self._widened or []
        is_distributed = extensions.of(self._plain).has(Order.DISTRIBUTION)
        for parameter in parameters_of(self._plain):
            if parameter.grad is not None and parameter.grad.dtype in HALVES:
                if not is_distributed:  # it may be DDP's view into a bucket, which must stay
                    parameter.grad = parameter.grad.detach()
                parameter.grad.data = parameter.grad.data.float()
                self._widened.append(parameter)
        if self._own_scale != 1:
            for grad in self._grads():
                grad.detach().div_(self._own_scale)
            self._own_scale = 1.0
        yield

    def _narrow(self) -> None:
        widened, self._widened = self._widened, None
        for parameter in widened or ():
            if (grad := grad_access.get(parameter)) is not None:
                grad.data = grad.data.to(parameter.dtype)

    def after_step(self) -> None:
        self._narrow()
        self._has_stepped = True
        grad_scaling.steer(None)  # the next loss may be another model's

    after_update = after_step

    def before_forward(self) -> None:
        if torch.is_grad_enabled():
            self._narrow()
            grad_scaling.steer(self._steer)

    def _steer(self, scaler: Any) -> None:
        self._has_seen_scaler |= scaler.is_enabled()
        self.scales.bound(scaler)

    def end_step(self, grad_scale: Tensor | None) -> Callable[[Tensor, Tensor], Tensor]:
        """Returns what makes a stand-in's gradient. `grad_scale` is what GradScaler has left."""
        if not self._has_seen_scaler and any(each.dtype is torch.float16 for each in self._grads()):
            self._has_seen_scaler = True
            log.warn(
                "the loss of an FP16 model is not scaled, so small gradients vanish: use a "
                "GradScaler, or optimizer.scale_loss(loss).backward()",
                UserWarning,
                stacklevel=8,
            )
        own_scale = self._own_scale
        divisor = None if grad_scale is None else grad_scale.reshape(()) * own_scale

        def unscale(grad: Tensor, stand_in: Tensor) -> Tensor:
            if divisor is None and own_scale == 1:
                return grad.to(stand_in.dtype)
            by = own_scale if divisor is None else divisor.to(grad.device)
            return grad.to(stand_in.dtype, copy=True).div_(by)

        return unscale
