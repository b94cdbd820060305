"""DDP's communication hook: each synchronised backward pass is one round."""

from __future__ import annotations

import collections
import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from perseus import log, settings, strategy
from perseus._core import Kind
from perseus.errors import SettingsError
from perseus.runtime import summary
from perseus.runtime.communicators import Communicator
from perseus.runtime.job import Job
from perseus.torch import algorithms, cuda, sync  # noqa: F401  they register themselves
from perseus.torch.compat import autograd, dynamo
from perseus.torch.compat.distributed import DdpModel
from perseus.torch.ddp import bucket_size, groups, hand_over
from perseus.torch.ddp.steps import Steps
from perseus.torch.ddp.views import DdpBucket, Views
from perseus.torch.ops import collectives, handles, objects
from perseus.torch.ops.options import ReduceOptions
from perseus.torch.reducer import gpus
from perseus.torch.reducer.gradient import Gradient
from perseus.torch.reducer.rounds import Rounds
from perseus.torch.reducer.step_state import Context
from perseus.torch.reducer.stragglers import Stopwatch
from perseus.torch.reducer.vote import Flag

_Future = Any  # of a tensor

_SUM = ReduceOptions()
_model_counts: weakref.WeakKeyDictionary[Communicator, int] = weakref.WeakKeyDictionary()

_announced: weakref.WeakKeyDictionary[Job, set[str]] = weakref.WeakKeyDictionary()


def say_why_not(reason: str, speaks: bool) -> None:
    if speaks:
        line = f"perseus: DDP reduces this model's gradients without Perseus, because {reason}"
        log.warning(line)


def _announce(job: Job, comm: Communicator, is_on_nccl: bool) -> None:
    """The backend's own line is about its collectives. Models that are alike share this one."""
    one_host = job.placement.count_hosts(comm.ranks) == 1
    if is_on_nccl:
        tcp_host = next(filter(None, map(job.gpu.without_rdma.get, comm.ranks)), None)
        wire = summary.wire_on_nccl(job.settings, one_host, not job.gpu.two_level, tcp_host)
    else:
        wire = summary.wire_on_host(job.settings, one_host, comm.size == 1)
    line = summary.of_ddp(job.settings, wire, comm.size == 1, one_host)
    if line not in _announced.setdefault(job, set()):
        _announced[job].add(line)
        log.info(line)


class Hook:
    """DDP's C++ half holds this where no collection sees it, so it must not hold the model."""

    def __init__(self, ddp: Any, starts_job: bool) -> None:
        self._ddp, model = weakref.ref(ddp), DdpModel(ddp)
        names = {id(parameter): name for name, parameter in ddp.module.named_parameters()}
        gradients = [Gradient(names[id(each)], each) for each in model.parameters()]
        job = groups.comm_of(ddp.process_group, ddp.device)[0] if starts_job else None
        self._steps = Steps(
            gradients, job.settings if job else settings.read(strategy.environment())
        )
        weakref.finalize(ddp, self._steps.release).atexit = False
        self.reducer, self._views = self._steps.reducer, Views(gradients)
        self._group: Callable[[], Any] = lambda: None
        self._stopwatch, self._gpu = Stopwatch(), cuda.device_of(gradients[0].parameter)
        self._waiting: collections.deque[tuple[DdpBucket, _Future]] = collections.deque()
        self._stands_in = False
        self._other_hook: Callable[[Any], _Future] | None = None
        if job:
            self._connect(ddp)
        spans_hosts = job is not None and len(job.placement.hosts) > 1
        self._has_shrunk_buckets = spans_hosts and self._gpu is None and bucket_size.shrink(ddp)
        model.set_hook(self, dynamo.untraced(Hook._take))

    def give_way_to(self, hook: Callable[[Any], _Future]) -> bool:
        """Returns whether this passes the buckets on, as DDP takes one hook for good."""
        ddp: Any = self._ddp()
        say_why_not("it has a communication hook", ddp.process_group.rank() == 0)
        self._other_hook, model = hook, DdpModel(ddp)
        self._views.forget_buckets()
        self._steps.release()
        self.reducer.disconnect()
        is_renewed = self._has_shrunk_buckets and not model.has_run
        if is_renewed:  # a hook of the user's sees the buckets that it would without Perseus
            model.renew_buckets(ddp.bucket_bytes_cap)
        return not is_renewed

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        self._stands_in = True
        try:
            yield
        finally:
            self._stands_in = False
            self._views.forget_buckets()

    def connect(self) -> None:
        if not self.reducer.rounds:
            self._connect(self._ddp())

    def _connect(self, ddp: Any) -> None:
        """All ranks of the model's group call this together."""
        job, comm = groups.comm_of(ddp.process_group, ddp.device)
        _model_counts[comm] = _model_counts.get(comm, 0) + 1
        label, gradients = f"DDP model {_model_counts[comm]}", self.reducer.gradients
        # DDP matches parameters by position, so their names may differ among ranks.
        own = None if comm.index else [gradient.name for gradient in gradients]
        names = objects.allgather_object(own, f"{label}.names", comm)[comm.ranks[0]]
        for gradient, name in zip(gradients, names):
            gradient.name = name
        self._group = weakref.ref(ddp.process_group)
        context = self.reducer.connect(job, comm, label)
        context.is_beside_torch = groups.is_torchs_own(ddp.process_group)
        why = hand_over.reason(ddp, job, comm)
        self.reducer.replicas.is_wanted = not why or hand_over.checks_replicas(job.settings)
        if why:
            context.torch_group = self._group
            hand_over.announce(job, comm, f"{label} is reduced by its group's own allreduce", why)
        elif self._gpu is not None:
            with handles.refusing(Kind.ALLREDUCE, f"{label}.GPUs", comm):
                job.engine.claim_gpu(self._gpu)
            gpus.set_up(context, opens_all_lanes=True)
        has_buffers = ddp.broadcast_buffers and any(True for _ in ddp.module.buffers())
        if (
            context.has_local_steps
            and comm.index == 0
            and (has_buffers or ddp.find_unused_parameters)
        ):
            line = (
                f"perseus: {label} waits for the other hosts in each step, despite local steps, "
                "unless it has broadcast_buffers=False and find_unused_parameters=False"
            )
            log.warning(line)
        if not context.is_beside_torch and comm.index == 0:
            _announce(job, comm, is_on_nccl=context.gpu_lanes > 0)

    def _is_capturing(self) -> bool:
        """A CUDA graph replays the group's allreduce, and nothing that the host has to do."""
        context = self.reducer.rounds.context if self.reducer.rounds else None
        if self._gpu is None or context is None:
            return False
        if not context.job.engine.is_capturing(self._gpu, cuda.current_stream(self._gpu)):
            return False
        if variables := context.job.settings.state_variables:
            raise SettingsError(f"{variables[0]} cannot go with a step that is in a CUDA graph")
        return True

    def _take(self, bucket: Any) -> _Future:
        """DDP calls this for each bucket in turn."""
        if self._other_hook:
            return self._other_hook(bucket)
        if self._is_capturing():
            return allreduce_hook(self._group(), bucket)
        with self.reducer.exclusive():
            if bucket.index() == 0:
                self._begin_pass()
            rounds, taken = self.reducer.rounds, self._views.point_at(bucket)
            assert rounds
            self._waiting.append((taken, future := torch.futures.Future()))  # type: ignore[var-annotated]
            self.reducer.mark_ready(taken.gradients, ())
        if bucket.is_last():
            # Just before DDP waits for the futures: other ranks may need the rest of this pass.
            ddp, end = self._ddp(), functools.partial(self._end_pass, rounds)
            end() if self._ends_at_last_bucket(ddp) else autograd.queue_callback(end)
        return future

    def _ends_at_last_bucket(self, ddp: Any) -> bool:
        if self._stands_in or ddp is None or DdpModel(ddp).is_static_start:
            return True
        # As a rank that has joined does, so that all launch before DDP's own next collective.
        return self._gpu is not None and bool(DdpModel(ddp).is_under_join)

    def _begin_pass(self) -> None:
        ddp: Any = self._ddp()  # a pass keeps working after its model has been dropped
        if not self.reducer.rounds or (ddp is not None and ddp.process_group is not self._group()):
            self._connect(ddp)
        rounds = self.reducer.rounds
        assert rounds
        if self._waiting:  # of a pass that has raised
            self._waiting.clear()
            self._views.end_pass()
        if ddp is not None:
            groups.follow_timeout(ddp.process_group, ddp.device, rounds.context.everyone)
        is_under_join = ddp is not None and DdpModel(ddp).is_under_join
        self._steps.begin_round(rounds, self._stands_in, is_under_join)
        self.reducer.begin_pass()

    @dynamo.untraced
    def _end_pass(self, rounds: Rounds) -> None:
        ddp: Any = self._ddp()
        if self._views.were_rearranged:
            self._views.were_rearranged = False
            rounds.flags.add(Flag.REORDERS)
        try:
            with self.reducer.exclusive():
                self.reducer.end_pass()
                results = [each.result() for each, _ in self._waiting]
                if ddp is not None and DdpModel(ddp).averages_over_active:
                    self._average_over_active_ranks(results, rounds.context)
                self._steps.end_round(ddp, rounds)
        finally:
            self._views.end_pass()
        self._stopwatch.note_step(rounds.context)
        for result in results:
            self._waiting.popleft()[1].set_result(result)

    def _average_over_active_ranks(self, results: list[torch.Tensor], context: Context) -> None:
        active, comm = torch.tensor([int(not self._stands_in)], device="cpu"), context.comm
        collectives.allreduce(active, f"{context.label}.active ranks", _SUM, True, True, comm)
        for result in results if int(active) < comm.size else ():
            result.mul_(comm.size / int(active))
