"""What a program should compute: one process makes every rank's passes, with plain torch."""

import torch

from support.loops.loop import Loop
from support.loops.on_ranks import Record


class _OneProcess(Loop):
    def __init__(self, program):
        super().__init__(program, is_sparse=False)
        self.add_hooks()
        self.record = Record()
        self.scaler = self.new_scaler() if program.scaling else None
        self.window = []  # the unscaled gradients of its steps so far

    def scale(self, loss):
        return self.scaler.scale(loss) if self.scaler else loss

    def own_gradients(self, rank):
        self.rank = rank
        self.model.zero_grad()
        for action in self.step.actions[rank]:
            self.act(action)
        return [each.grad for each in self.model.parameters()]

    def set_gradients(self, lists, factor):
        """Each parameter's is the sum over the lists, times the factor."""
        for parameter, grads in zip(self.model.parameters(), zip(*lists)):
            grads = [each for each in grads if each is not None]
            parameter.grad = sum(grads) * factor if grads else None

    def take_step(self, index):
        program, step = self.program, self.step
        share = 1 if program.sums else 1 / len(program.members)
        self.set_gradients([self.own_gradients(rank) for rank in step.actions], share)
        # To zero by hand is a use of `.grad`, which may end a round that others then read.
        is_calm = program.is_even(step) and not step.has_action("grad.zero_()", "grad.data.zero_()")
        # A pass that raises starts no round, so ranks in a collective cannot answer a reader.
        has_collective = step.collective_before_edit or step.collective_after_edit
        is_answered = not (step.ends_by_raising and has_collective)
        is_average = is_calm and is_answered and program.is_complete(step)
        if is_average and program.window == 1 and not program.is_sharded:
            self.record.reads[index] = self.model.head.grad.double().numpy() / self.factor
        if self.scaler:
            self.scaler.unscale_(self.optimizer)
            self.scaler.update()
            self.record.scales[index] = self.scaler.get_scale()
            if self.scaler.get_scale() < self.factor:
                return
        self.window.append([each.grad for each in self.model.parameters()])
        if len(self.window) == program.window:
            self.set_gradients(self.window, 1 / program.window)
            self.window.clear()
            self.edit(self.parameters())
            if step.adds_own_term:  # the term is linear in the rank
                self.add_term(sum(program.members) / len(program.members))
            self.optimizer.step()


def run(program, refused):
    """Returns a `Record`. The steps that the ranks have refused are left out."""
    process = _OneProcess(program)
    for index, step in enumerate(program.steps):
        process.step, process.factor = step, float(process.scale(torch.ones(())))
        process.change_parameters(step.change)
        if index not in refused:
            process.take_step(index)
        process.record.weights[index] = process.weights()
    return process.record
