"""Torch tensors on the core. The public API is in the `horovod` subpackage."""
