"""Dense gradients of one type and device that are agreed on and sent as one, in place."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Collection, Iterable, Sequence

import torch

from perseus import _core
from perseus.job.communicators import Communicator
from perseus.job.startup import Job
from perseus.torch import cuda
from perseus.torch.gradients.course import Course
from perseus.torch.gradients.gradient import Choice, Gradient, Method
from perseus.torch.ops import tensors
from perseus.torch.ops.options import ReduceOptions, Reduction

_GRAD = operator.attrgetter("grad")
_DTYPE = operator.attrgetter("dtype")
_IS_CPU = operator.attrgetter("is_cpu")


@dataclasses.dataclass(frozen=True)
class Origin:
    """Whose gradients are reduced, and among whom."""

    job: Job
    comm: Communicator
    label: str
    method: Method
    course: Course


@dataclasses.dataclass(frozen=True)
class Member:
    """A gradient as it was planned, with the order in memory that all ranks send it in."""

    gradient: Gradient
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    gpu: int | None

    @classmethod
    def of(cls, gradient: Gradient, strides: tuple[int, ...]) -> Member:
        tensor = gradient.parameter
        gpu = cuda.device_of(tensor)
        return cls(gradient, tensor.shape, strides, tensor.dtype, tensor.device, gpu)

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize


class Bucket:
    def __init__(
        self, origin: Origin, name: str, members: Sequence[Member], choice: Choice
    ) -> None:
        self.members = members
        self.missing = len(members)  # gradients that this backward pass has still to deliver
        self.handle: _core.Handle | None = None
        self.channel = origin.comm.channel
        self.dtype, self._device, self.gpu = members[0].dtype, members[0].device, members[0].gpu
        settings = origin.job.settings
        self.usual_options = origin.method.bucket_options(settings, self.gpu is not None, choice)
        self.use(self.usual_options)
        self._name = name
        self._parameters = [member.gradient.parameter for member in members]
        self._counts = [member.shape.numel() for member in members]
        self._converts = self._reduction.dtype is not self.dtype or self.dtype.is_complex
        self._is_row_major = all(
            torch.empty_strided(each.shape, each.strides, device="meta").is_contiguous()
            for each in members
        )
        self._sent: Sequence[Member] = ()
        self._grads: list[torch.Tensor | None] = []
        self._staged: list[tuple[torch.Tensor, torch.Tensor]] = []

    def use(self, options: ReduceOptions) -> None:
        self.options = options
        self._reduction = options.for_type(self.dtype)

    def is_on_current_stream(self, streams: Collection[int]) -> bool:
        """Whether torch may work on gradients that were accumulated on these streams."""
        return self.gpu is None or set(streams) <= {cuda.current_stream(self.gpu)}

    def fits(self, member: Member) -> bool:
        """False once the parameter has another type, shape or device, or its gradient is sparse."""
        grad = member.gradient.parameter.grad
        tensor = member.gradient.parameter if grad is None else grad
        return (
            tensor.dtype is self.dtype
            and tensor.shape == member.shape
            and tensor.device == self._device
            and tensor.layout is torch.strided
        )

    def send_if_all_fit(self, streams: Collection[int]) -> None:
        """For the hook that delivers the last member, with the streams that autograd has used.

        A model may have thousands of small tensors, so the loops here are `map`s, which run in C.
        """
        grads = list(map(_GRAD, self._parameters))
        try:
            addresses = list(map(torch.Tensor.data_ptr, grads))
        except (TypeError, RuntimeError):  # a hook of the user's dropped one, or one is sparse
            return
        if self._converts or set(map(_DTYPE, grads)) != {self.dtype}:
            return
        if self._is_row_major:
            fit = all(map(torch.Tensor.is_contiguous, grads))
            fit = fit and list(map(torch.Tensor.numel, grads)) == self._counts
        else:
            fit = all(
                g.stride() == m.strides and g.shape == m.shape for g, m in zip(grads, self.members)
            )
        if self.gpu is None:
            fit = fit and all(map(_IS_CPU, grads))
        else:
            fit = fit and set(map(cuda.device_of, grads)) == {self.gpu}
        if fit and all(addresses):
            self._submit(self._reduction, self._name, addresses, self._counts, grads, streams)
            self._note_sent(self.members, grads)

    def send(self, members: Sequence[Member]) -> None:
        """Sends members that some rank has a gradient for. This rank's missing ones are zero."""
        grads = [self._grad_of(member) for member in members]
        buffers = [self._buffer_for(member, grad) for member, grad in zip(members, grads)]
        addresses = [tensors.address_of(buffer) for buffer in buffers]
        counts = [buffer.numel() * self._reduction.parts for buffer in buffers]
        self._submit(self._reduction, self._name, addresses, counts, buffers)
        self._note_sent(members, grads)

    def _grad_of(self, member: Member) -> torch.Tensor | None:
        if not self.fits(member):
            return None
        parameter = member.gradient.parameter
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        return parameter.grad

    def _buffer_for(self, member: Member, grad: torch.Tensor | None) -> torch.Tensor:
        dtype = self._reduction.dtype
        in_place = grad is not None and grad.dtype is dtype and grad.stride() == member.strides
        if grad is not None and in_place and not grad.is_conj():
            return grad
        buffer = torch.empty_strided(member.shape, member.strides, dtype=dtype, device=self._device)
        if grad is None:
            return buffer.zero_()
        self._staged.append((grad.detach(), buffer))
        return buffer.copy_(grad.detach())

    def _submit(
        self,
        reduction: Reduction,
        name: str,
        addresses: list[int],
        counts: list[int],
        owners: list[torch.Tensor],
        streams: Iterable[int] = (),
    ) -> None:
        place = None
        if self.gpu is not None:
            place = self.gpu, list({*streams, cuda.current_stream(self.gpu)})
            # Aliases hold on to the memory even if a gradient is given other data.
            owners = list(map(torch.Tensor.detach, owners))
        self.handle = self.channel.allreduce_bucket(
            reduction.core, name, addresses, counts, place, owners
        )

    def _note_sent(self, members: Sequence[Member], grads: list[torch.Tensor | None]) -> None:
        self._sent, self._grads = members, grads
        for member, grad in zip(members, grads):
            if grad is not None:
                member.gradient.fresh = False

    def is_working_on(self, grad: torch.Tensor | None) -> bool:
        return any(grad is sent for sent in self._grads)

    def forget_if_withdrawn(self) -> None:
        if self.handle is not None and self.handle.is_withdrawn():
            for member in self._sent:
                member.gradient.fresh = True
            self._release()
            self.handle = None

    def goes_on(self) -> bool:
        """After `handle` has finished: whether the bucket has started a further operation."""
        return False

    def land(self) -> None:
        """After `handle` has finished: hands the results over. The bucket still counts as sent."""
        assert self.handle is not None
        if not self._sent:
            return
        bad_in, bad_out = self._store_results()
        for index, (member, sent) in enumerate(zip(self._sent, self._grads)):
            gradient = member.gradient
            gradient.reduced = None if gradient.fresh else sent
            gradient.own_is_finite = index not in bad_in
            gradient.result_is_finite = index not in bad_out
            if gradient.twins:
                gradient.tell_twins()
        self._release()

    def _store_results(self) -> tuple[set[int], set[int]]:
        """Returns which of those sent were not finite on this rank, and which are not now."""
        assert self.handle is not None
        for grad, buffer in self._staged:
            grad.copy_(buffer)
            cuda.note_use(buffer)
        return set(self.handle.inputs_not_finite()), set(self.handle.outputs_not_finite())

    def results(self) -> list[tuple[Gradient, torch.Tensor]]:
        """What came off the wire for each member."""
        gradients = (member.gradient for member in self.members if self.fits(member))
        return [(each, each.reduced) for each in gradients if each.reduced is not None]

    def _release(self) -> None:
        self._sent, self._grads, self._staged = (), [], []
