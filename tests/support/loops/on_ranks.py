"""Runs a program as one of its ranks."""

import contextlib
import copy
import dataclasses
import time
import warnings

import torch

import perseus.torch.horovod as hvd
from perseus.torch.optim import ShardedOptimizer, master_params, mixed_precision
from support.loops.loop import FIRST_SCALE, Loop, Model
from support.loops.program import CLAMP_EARLIER, Pass

_BUSY_SECONDS = 1.5  # longer than a backward pass waits at first


class _Lossless(hvd.compression.Compressor):
    @staticmethod
    def compress(tensor):
        return tensor.flatten().flip(0) * 0.5, tensor.shape

    @staticmethod
    def decompress(tensor, shape):
        return tensor.flip(0).view(shape) * 2


_COMPRESSION = {None: hvd.Compression.none, "fp16": hvd.Compression.fp16, "own": _Lossless}


@dataclasses.dataclass
class Record:
    """What a rank has seen, by the index of the step."""

    weights: dict = dataclasses.field(default_factory=dict)
    reads: dict = dataclasses.field(default_factory=dict)
    scales: dict = dataclasses.field(default_factory=dict)
    refusals: dict = dataclasses.field(default_factory=dict)


class _Rank(Loop):
    def __init__(self, program, process_set):
        super().__init__(program, is_sparse=True)
        self.rank, self.process_set = hvd.rank(), process_set
        self.record, self.other_optimizers = Record(), []
        if program.hooks_before_wrapping:
            self.add_hooks()
        wrap = ShardedOptimizer if program.is_sharded else hvd.DistributedOptimizer
        self.optimizer = wrap(
            self.optimizer,
            self.model.named_parameters(),
            compression=_COMPRESSION[program.compression],
            backward_passes_per_step=program.declared_passes,
            op=hvd.Sum if program.sums else hvd.Average,
            process_set=process_set,
            **({"sparse_as_dense": True} if program.sparse == "as dense" else {}),
        )
        if program.is_o2:
            mixed_precision(self.model, self.optimizer, max_loss_scale=FIRST_SCALE)
        if not program.hooks_before_wrapping:
            self.add_hooks()
        self.scaler = self.new_scaler() if program.scaling == "GradScaler" else None

    def scale(self, loss):
        if self.scaler:
            return self.scaler.scale(loss)
        return self.optimizer.scale_loss(loss) if self.program.scaling else loss

    def read(self):
        grad = self.model.head.grad
        return None if grad is None else grad.double().numpy() / self.factor

    def disturb(self, action):
        if action in ("nap", "be busy"):
            time.sleep(0.005 if action == "nap" else _BUSY_SECONDS)
        elif action == "read":
            self.read()
        elif action == "autograd.grad":
            loss = self.model(Pass("whole", 0))
            torch.autograd.grad(loss, self.parameters(), allow_unused=True)
        elif action == "copy the optimizer":
            self.other_optimizers.append(copy.deepcopy(self.optimizer))
        else:
            assert action == "build an optimizer"
            twin = Model(self.program, is_sparse=True)
            plain = torch.optim.SGD(twin.parameters(), 0.1)
            self.other_optimizers.append(hvd.DistributedOptimizer(plain, twin.named_parameters()))

    def meet(self):
        count = hvd.allreduce(
            torch.ones(()), name="count", op=hvd.Sum, process_set=self.process_set
        )
        assert count == len(self.step.actions)

    def take_step(self, index):
        step, earlier_grads = self.step, None
        self.zero(step.zeroing)
        if step.edit == CLAMP_EARLIER:
            for parameter in (each for each in self.parameters() if each.grad is None):
                parameter.grad = torch.zeros_like(parameter)
            earlier_grads = self.grads()
        for action in step.actions[self.rank]:
            self.act(action) or self.disturb(action)
        if step.reader == self.rank:
            self.record.reads[index] = self.read()
        if step.collective_before_edit:
            self.meet()
        if step.synchronizes:
            self.optimizer.synchronize()
        if step.has_edit:
            parameters = self.parameters()
            if self.scaler:
                self.scaler.unscale_(self.optimizer)
            elif self.program.is_o2:
                parameters = list(master_params(self.optimizer))
            self.edit(parameters, earlier_grads)
        if step.adds_own_term:
            self.add_term(self.rank)
        if step.collective_after_edit:
            self.meet()
        skips = (
            self.optimizer.skip_synchronize if step.skips_synchronize else contextlib.nullcontext
        )
        with skips():
            self.scaler.step(self.optimizer) if self.scaler else self.optimizer.step()
        if self.scaler:
            self.scaler.update()
            self.record.scales[index] = self.scaler.get_scale()

    def train(self):
        for index, step in enumerate(self.program.steps):
            if self.rank not in step.actions or (self.record.refusals and self.program.carries):
                break
            self.step, self.factor = step, float(self.scale(torch.ones(())))
            self.change_parameters(step.change)
            try:
                self.take_step(index)
            except hvd.DivergenceError as error:
                self.record.refusals[index] = str(error)
                self.optimizer.zero_grad()
                self.scaler = self.scaler and self.new_scaler(self.factor)  # it is in mid-step
            self.record.weights[index] = self.weights()


def run(program):
    """Returns this rank's `Record`, or None outside of the process set."""
    is_whole_job = len(program.members) == program.size
    process_set = hvd.global_process_set if is_whole_job else hvd.add_process_set(program.members)
    rank = None
    if process_set.included():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # many of these loops are unwise
            rank = _Rank(program, process_set)
            rank.train()
        del rank.optimizer, rank.other_optimizers  # now, so that each seed stands alone
    if program.joins:
        hvd.join()
    if not is_whole_job:
        hvd.remove_process_set(process_set)
    return rank and rank.record
