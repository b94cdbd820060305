"""LAMB (You and others, "Large Batch Optimization for Deep Learning", 2020)."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from perseus.torch import cuda
from perseus.torch.compat import names

Tensors = list[torch.Tensor]


class LAMB(torch.optim.Optimizer):
    """Adam's update, which each tensor scales to the learning rate times its own norm.

    Args:
        adam_w_mode: The decay is added to the update, as in the paper. Otherwise, to the gradient.
        grad_averaging: The first moment takes in `1 - betas[0]` of a gradient. Otherwise, all.
        set_grad_none: What `zero_grad()` does by default.
        max_grad_norm: The gradients of all groups count as scaled down to this norm, if theirs is
            larger. `.grad` is left as it is. None or 0 turns that off.
    """

    # For a sharded optimizer: adds up what the ranks have found for their shards.
    _sum_over_shards: Callable[[torch.Tensor], torch.Tensor] | None = None

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        weight_decay: float = 0,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float | None = 1,
    ) -> None:
        amounts = {
            "lr": lr,
            "weight_decay": weight_decay,
            "eps": eps,
            "max_grad_norm": max_grad_norm,
        }
        for name, value in amounts.items():
            if not (value is None and name == "max_grad_norm") and not value >= 0:  # type: ignore[operator]
                raise ValueError(f"{name} is {value}; it must be at least 0")
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas is {betas}; it takes two numbers from 0 to below 1")
        flags = {
            "adam_w_mode": adam_w_mode,
            "grad_averaging": grad_averaging,
            "set_grad_none": set_grad_none,
        }
        super().__init__(params, {**amounts, "betas": tuple(betas), **flags})

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.defaults["set_grad_none"] if set_to_none is None else set_to_none)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        batches = list(self._batches())
        total = None
        if any(group["max_grad_norm"] for group, _, _ in batches):
            norms = [self._norms(grads) for _, _, grads in batches]
            total = torch.cat([each.to(norms[0].device) for each in norms]).norm()
        for group, parameters, grads in batches:
            limit = group["max_grad_norm"]
            is_clipped = total is not None and limit and limit < math.inf
            share = (limit / total).clamp(max=1) if is_clipped else None
            self._update(group, parameters, grads, share)
        return loss

    def _batches(self) -> Iterator[tuple[dict[str, Any], Tensors, Tensors]]:
        """The parameters that have gradients, by group, device and type, with those gradients."""
        for group in self.param_groups:
            by_kind: dict[tuple[torch.device, torch.dtype], Tensors] = {}
            for parameter in (each for each in group["params"] if each.grad is not None):
                if parameter.grad.is_sparse or parameter.is_complex():
                    raise ValueError("LAMB takes dense gradients of real numbers")
                if parameter.dtype is torch.float16:
                    raise ValueError(
                        "LAMB's moments would vanish in float16; see mixed_precision()"
                    )
                by_kind.setdefault((parameter.device, parameter.dtype), []).append(parameter)
            for parameters in by_kind.values():
                yield group, parameters, [each.grad for each in parameters]  # type: ignore[misc]

    def _norms(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        norms = torch.stack(names.foreach_norm(list(tensors)))
        norms = norms.to(torch.promote_types(norms.dtype, torch.float32))
        return self._sum_over_shards(norms.square()).sqrt() if self._sum_over_shards else norms

    def _update(
        self, group: dict[str, Any], parameters: Tensors, grads: Tensors, share: torch.Tensor | None
    ) -> None:
        (beta1, beta2), decay = group["betas"], group["weight_decay"]
        states = [self.state[each] for each in parameters]
        for state, parameter in zip(states, parameters):
            if not state:
                state.update(
                    step=0,
                    exp_avg=torch.zeros_like(parameter),
                    exp_avg_sq=torch.zeros_like(parameter),
                )
            state["step"] += 1
        means, squares = ([state[key] for state in states] for key in ("exp_avg", "exp_avg_sq"))
        # Plain numbers save passes over the tensors, but to read them would wait for a GPU.
        is_on_gpu = cuda.device_of(parameters[0]) is not None
        if share is not None and is_on_gpu:
            grads = list(names.foreach_mul(grads, share.to(parameters[0].device)))
        elif share is not None and (factor := float(share)) != 1:
            grads = list(names.foreach_mul(grads, factor))
        if decay and not group["adam_w_mode"]:
            grads = list(names.foreach_add(grads, parameters, alpha=decay))
        names.foreach_mul_(means, beta1)
        names.foreach_add_(means, grads, alpha=1 - beta1 if group["grad_averaging"] else 1)
        names.foreach_mul_(squares, beta2)
        names.foreach_addcmul_(squares, grads, grads, 1 - beta2)
        del grads

        spreads = names.foreach_div(squares, [1 - beta2 ** state["step"] for state in states])
        names.foreach_sqrt_(spreads)
        names.foreach_add_(spreads, group["eps"])
        names.foreach_mul_(spreads, [1 - beta1 ** state["step"] for state in states])
        updates = names.foreach_div(means, spreads)
        del spreads
        if decay and group["adam_w_mode"]:
            names.foreach_add_(updates, parameters, alpha=decay)

        of_weights, of_updates = self._norms([*parameters, *updates]).chunk(2)
        trust = torch.where((of_weights > 0) & (of_updates > 0), of_weights / of_updates, 1.0)
        if is_on_gpu:
            names.foreach_addcmul_(parameters, updates, (trust * -group["lr"]).unbind())
        else:
            names.foreach_mul_(updates, (trust * -float(group["lr"])).tolist())
            names.foreach_add_(parameters, updates)
