"""DDP's communication hook: each synchronised backward pass is one round."""

from __future__ import annotations

import collections
import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from perseus import settings, strategy
from perseus.job import current, summary
from perseus.job.communicators import Communicator
from perseus.job.of_group import GroupJob
from perseus.settings import LogLevel
from perseus.torch.ddp import bucket_size, groups
from perseus.torch.ddp.shadows import Filling, Shadows
from perseus.torch.ddp.steps import Steps
from perseus.torch.gradients.bucket import Origin
from perseus.torch.gradients.course import Course
from perseus.torch.gradients.gradient import Method
from perseus.torch.gradients.rounds import Rounds
from perseus.torch.gradients.stragglers import Stopwatch
from perseus.torch.ops import collectives, objects
from perseus.torch.ops.options import ReduceOptions

_Future = Any  # of a tensor

_SUM = ReduceOptions()
_model_counts: weakref.WeakKeyDictionary[Communicator, int] = weakref.WeakKeyDictionary()


def say_why_not(reason: str, speaks: bool) -> None:
    level = settings.read_or_none(strategy.environment(), "log_level")
    if speaks:
        line = f"perseus: DDP reduces this model's gradients without Perseus, because {reason}"
        summary.say(settings.Settings(log_level=level or LogLevel.TRACE), line, LogLevel.WARNING)


class _Company:
    """Whether GPU buckets may leave during backward.

    Two NCCLs deadlock if the ranks launch on them in different orders, and a bucket is launched
    when the ranks agree, whatever torch does meanwhile. So a pass must have shown that it is quiet.
    """

    def __init__(self) -> None:
        self._calls: list[int] = []
        self._has_been_quiet = self._has_been_busy = False

    def begin_pass(self) -> None:
        self._calls = groups.count_nccl_calls()

    def end_pass(self, bucket_count: int) -> None:
        self._has_been_busy |= groups.count_nccl_calls() != self._calls
        self._has_been_quiet |= bucket_count > 1

    @property
    def is_quiet(self) -> bool:
        # Torch does not count sends and receives, which mostly come with more groups.
        is_alone = GroupJob.running == 1 and current.running() is None and len(self._calls) <= 1
        was_quiet = self._has_been_quiet and not self._has_been_busy
        return was_quiet and is_alone and groups.count_nccl_calls() == self._calls


class Route:
    """DDP's C++ half holds this where no collection sees it, so it must not hold the model."""

    def __init__(self, ddp: Any) -> None:
        self._ddp = weakref.ref(ddp)
        self._shadows = Shadows(ddp)
        self._course = Course()
        self._steps: Steps | None = None
        self._group: Callable[[], Any] = lambda: None
        self._rounds: Rounds | None = None
        self._stopwatch: Stopwatch | None = None
        self._company = _Company()
        self._waiting: collections.deque[tuple[Filling, _Future]] = collections.deque()
        self._stands_in = self._has_shrunk_buckets = False
        self._other_hook: Callable[[Any], _Future] | None = None

    def has_work(self, group: Any) -> bool:
        if group.size() > 1:
            return True
        chosen = settings.read(strategy.environment())
        return chosen.nan_check or chosen.fused_optimizer or chosen.accumulated_steps > 1

    def take_over(self, ddp: Any, starts_job: bool) -> None:
        if starts_job:
            self._connect(ddp)
        chosen = (
            self._rounds.job.settings if self._rounds else settings.read(strategy.environment())
        )
        if chosen.checks_finite or chosen.fused_optimizer:
            self._steps = Steps(self._shadows, self._course, chosen)
            weakref.finalize(ddp, self._steps.release)
        if self._rounds and len(self._rounds.job.placement.hosts) > 1:
            self._has_shrunk_buckets = bucket_size.shrink(ddp)
        dist._register_comm_hook(ddp.reducer, self, torch._disable_dynamo(Route._take))

    def give_way_to(self, hook: Callable[[Any], _Future]) -> bool:
        """Returns whether this passes the buckets on, as DDP takes one hook for good."""
        ddp: Any = self._ddp()
        say_why_not("it has a communication hook", ddp.process_group.rank() == 0)
        self._other_hook, self._rounds, self._stopwatch = hook, None, None
        self._shadows.forget_buckets()
        if self._steps:
            self._steps.release()
        is_renewed = self._has_shrunk_buckets and not ddp._lazy_init_ran
        if is_renewed:
            bucket_size.put_back(ddp)
        return not is_renewed

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        self._stands_in = True
        try:
            yield
        finally:
            self._stands_in = False
            self._shadows.forget_buckets()

    def _connect(self, ddp: Any) -> Rounds:
        """All ranks of the model's group call this together."""
        job, comm = groups.comm_of(ddp.process_group, ddp.device)
        _model_counts[comm] = _model_counts.get(comm, 0) + 1
        self._label = f"DDP model {_model_counts[comm]}"
        # DDP matches parameters by position, so their names may differ among ranks.
        gradients = self._shadows.gradients
        own = None if comm.index else [gradient.name for gradient in gradients]
        names = objects.allgather_object(own, f"{self._label}.names", comm)[comm.ranks[0]]
        for gradient, name in zip(gradients, names):
            gradient.name, gradient.bucket = name, None
        self._group = weakref.ref(ddp.process_group)
        self._rounds = Rounds(Origin(job, comm, self._label, Method(), self._course))
        is_timed = job.settings.perf_check_steps and comm.size > 1
        self._stopwatch = Stopwatch(job, comm, self._label) if is_timed else None
        return self._rounds

    def _take(self, bucket: Any) -> _Future:
        """DDP calls this for each bucket in turn."""
        if self._other_hook:
            return self._other_hook(bucket)
        rounds = self._begin_pass() if bucket.index() == 0 else self._rounds
        assert rounds is not None
        filling, future = self._shadows.point_at(bucket), torch.futures.Future()  # type: ignore[var-annotated]
        self._waiting.append((filling, future))
        for gradient in filling.gradients:
            gradient.fresh = True
            if gradient.bucket is not None:
                gradient.bucket.missing -= 1
        if rounds.gpu is None or self._company.is_quiet:
            rounds.send_complete_buckets(())
        if bucket.is_last():
            self._end_pass_in_time(rounds)
        return future

    def _end_pass_in_time(self, rounds: Rounds) -> None:
        """Just before DDP waits for the futures: other ranks may need the rest of this pass."""
        ddp: Any = self._ddp()
        is_static_start = ddp is None or (ddp.static_graph and not ddp._has_rebuilt_buckets)
        if self._stands_in or is_static_start:  # then DDP waits straight away
            return self._end_pass(rounds)
        engine: Any = torch.autograd.Variable._execution_engine
        engine.queue_callback(functools.partial(self._end_pass, rounds))

    def _begin_pass(self) -> Rounds:
        ddp: Any = self._ddp()
        rounds = self._rounds
        # A pass keeps working after its model has been dropped.
        if rounds is None or (ddp is not None and ddp.process_group is not self._group()):
            rounds = self._connect(ddp)
        self._waiting.clear()
        if ddp is not None:
            groups.follow_timeout(ddp.process_group, ddp.device, rounds.comm)
        if self._steps:
            may_differ = ddp is not None and ddp._join_config.enable
            self._steps.begin_round(
                self._stands_in, rounds.comm if may_differ else None, self._label
            )
        if rounds.gpu is not None:
            self._company.begin_pass()
        rounds.begin_pass(sends=True)
        return rounds

    @torch._disable_dynamo
    def _end_pass(self, rounds: Rounds) -> None:
        ddp: Any = self._ddp()
        shadows = self._shadows
        if rounds.gpu is not None:
            self._company.end_pass(len(self._waiting))
        if shadows.were_rearranged:
            shadows.were_rearranged = False
            rounds.plan_again()
        while not rounds.close(shadows.gradients):
            pass
        carries = bool(rounds.job.settings.carrying)
        results = [filling.result(carries) for filling, _ in self._waiting]
        if ddp is not None and ddp._join_config.enable and not ddp._divide_by_initial_world_size:
            self._average_over_active_ranks(results, rounds.comm)
        if self._steps:
            self._steps.end_round(ddp, rounds, self._label)
        if self._stopwatch:
            self._stopwatch.note_step()
        for result in results:
            self._waiting.popleft()[1].set_result(result)

    def _average_over_active_ranks(self, results: list[torch.Tensor], comm: Communicator) -> None:
        active = torch.tensor([int(not self._stands_in)], device="cpu")
        name = f"{self._label}.active ranks"
        collectives.allreduce(active, name, _SUM, in_place=True, wait=True, comm=comm)
        for result in results if int(active) < comm.size else ():
            result.mul_(comm.size / int(active))
