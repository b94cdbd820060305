"""When ranks communicate, and what. Of the policies that accept an optimizer, the last gets it."""

from perseus.torch.reducer.policy import register
from perseus.torch.sync import accumulation, adasum, local_steps

register(accumulation.Accumulation)
register(adasum.Adasum)
register(local_steps.LocalSteps)
