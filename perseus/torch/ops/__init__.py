"""Collectives on tensors and objects."""

from perseus.torch.compat import dynamo
from perseus.torch.ops import profiling, tracing

# Here, since all that uses the core imports this package.
dynamo.install()
profiling.install()
tracing.install()
