"""Collectives on tensors and objects."""

from perseus.torch.compat import dynamo

dynamo.install()  # here, since all that uses the core imports this package
