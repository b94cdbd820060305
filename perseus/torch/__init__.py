"""Torch tensors on the core. The public API is in the `horovod` subpackage."""

# First, since its import has `perseus` extend it, which imports modules of this package.
import torch  # noqa: F401
