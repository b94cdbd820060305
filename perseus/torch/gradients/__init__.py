"""Reduces the gradients of a set of parameters while backward goes on."""

from perseus.torch.gradients.gradient import Compressor, Method
from perseus.torch.gradients.reducer import Reducer

__all__ = ["Compressor", "Method", "Reducer"]
