"""Fast data-parallel training for PyTorch. Horovod's API is in `perseus.torch.horovod`."""

__version__ = "0.1.0"
