"""Commits on disk."""
