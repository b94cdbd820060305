"""Collectives on tensors and objects."""
