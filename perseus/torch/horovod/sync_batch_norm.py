"""Batch normalization over the batches of all ranks.

Each direction takes one sum, to which a rank with no samples contributes nothing but zeros.
"""

# No postponed annotations here: TorchScript cannot read them.
from typing import Any, Optional

import torch
from torch.autograd.function import once_differentiable
from torch.nn import functional

from perseus.torch import cuda
from perseus.torch.compat.names import BatchNorm
from perseus.torch.horovod.basics import rank, size
from perseus.torch.ops import collectives
from perseus.torch.ops.options import ReduceOptions

_SUM = ReduceOptions()


def _sum_over_ranks(tensor: torch.Tensor, name: str) -> None:
    """On a GPU the stream waits for it, so that the host can go on to the next layers."""
    waits = cuda.device_of(tensor) is None
    collectives.allreduce(tensor, name, _SUM, in_place=True, wait=waits).result_in_stream()


def _all_but_channels(batch: torch.Tensor) -> list[int]:
    return [0, *range(2, batch.dim())]


def _moments_of_all_ranks(batch: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The count of values a channel, their mean and their biased variance, in float64."""
    channels = batch.shape[1]
    table = batch.new_zeros(size(), 2 * channels + 1)
    if batch.numel():
        variance, mean = torch.var_mean(batch, _all_but_channels(batch), correction=0)
        table[rank()] = torch.cat([mean.new_full([1], batch.numel() // channels), mean, variance])
    # A row for each rank, because a sum of squares would lose a small variance to a large mean.
    _sum_over_ranks(table, "SyncBatchNorm.forward")
    counts, means, variances = table.double().split([1, channels, channels], dim=1)
    count = counts.sum()
    shares = counts / count.clamp(min=1)
    mean = (shares * means).sum(0)
    return count, mean, (shares * (variances + (means - mean).square())).sum(0)


class _Normalize(torch.autograd.Function):
    """The gradient of the batch includes its effect on the moments, and so on the other ranks."""

    @staticmethod
    def forward(
        ctx: Any,
        batch: torch.Tensor,
        weight: Optional[torch.Tensor],
        bias: Optional[torch.Tensor],
        count: torch.Tensor,
        mean: torch.Tensor,
        variance: torch.Tensor,
        eps: float,
    ) -> torch.Tensor:
        ctx.save_for_backward(batch, weight, count, mean, (variance + eps).rsqrt())
        return functional.batch_norm(batch, mean, variance, weight, bias, False, 0.0, eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        batch, weight, count, mean, inverse_deviation = ctx.saved_tensors
        others = _all_but_channels(batch)
        by_channel = [len(mean)] + [1] * (batch.dim() - 2)
        normalized = (batch - mean.view(by_channel)).mul_(inverse_deviation.view(by_channel))
        weight_grad = (normalized * grad).sum(others)
        bias_grad = grad.sum(others, dtype=mean.dtype)
        # Even if this rank's batch needs no gradient: another's may.
        sums = torch.stack([weight_grad, bias_grad])
        _sum_over_ranks(sums, "SyncBatchNorm.backward")

        for_batch, for_weight, for_bias = ctx.needs_input_grad[:3]
        batch_grad = None
        if for_batch:
            scale = inverse_deviation if weight is None else inverse_deviation * weight
            slope, offset = (sums * (scale / -count)).view(2, *by_channel)
            batch_grad = normalized.mul_(slope).add_(offset).addcmul_(grad, scale.view(by_channel))
        grads = batch_grad, weight_grad if for_weight else None, bias_grad if for_bias else None
        return *grads, None, None, None, None


class SyncBatchNorm(BatchNorm):
    """BatchNorm over the concatenation of all ranks' batches, which may be uneven or empty.

    Takes input of shape (N, C, ...) on the CPU or a GPU. The gradients of `weight` and `bias` are
    this rank's share, which the optimizer reduces like any other. There is no second derivative.

    All ranks must run their layers in the same order, forward and backward. Only in eval mode with
    running statistics is there no communication.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: Optional[float] = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)

    def _check_input_dim(self, input: torch.Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(
                f"expected at least 2D input, of shape (N, C, ...), not {input.dim()}D"
            )

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        self._check_input_dim(input)
        if self.training or self.running_mean is None:
            return self._normalize_by_batch(input)
        return functional.batch_norm(
            input, self.running_mean, self.running_var, self.weight, self.bias, False, 0.0, self.eps
        )

    @torch.jit.unused  # so that a trained model can be scripted for inference
    def _normalize_by_batch(self, batch: torch.Tensor) -> torch.Tensor:
        if size() == 1:
            return super().forward(batch)
        dtype = torch.promote_types(batch.dtype, torch.float32)
        count, mean, variance = _moments_of_all_ranks(batch.detach().to(dtype))
        # Reading the count waits for the GPU, but a rank with two values knows enough without it.
        values = 2 if batch.numel() > batch.shape[1] else int(count)
        tracks = self.training and self.track_running_stats
        if tracks and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
        if values == 1:
            raise ValueError(
                "Expected more than 1 value per channel when training, but the batches of all "
                f"ranks have only 1 together; this rank's has shape {list(batch.shape)}"
            )
        if tracks and values:
            self._track(mean, variance * (count / (count - 1)))
        weight, bias = (
            each if each is None else each.to(dtype) for each in (self.weight, self.bias)
        )
        moments = (each.to(dtype) for each in (count, mean, variance))
        return _Normalize.apply(batch, weight, bias, *moments, self.eps)  # type: ignore[no-any-return]

    def _track(self, mean: torch.Tensor, variance: torch.Tensor) -> None:
        share: Any = self.momentum or 0.0
        if self.momentum is None and self.num_batches_tracked is not None:
            share = 1 / self.num_batches_tracked.double()
        for running, latest in (self.running_mean, mean), (self.running_var, variance):
            if running is not None:
                running.copy_(running.double().lerp(latest.view_as(running), share))
