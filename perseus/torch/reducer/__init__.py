"""Reduces the gradients of a set of parameters while backward goes on."""
