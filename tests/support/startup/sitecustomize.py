"""Runs first in each Python process that a test starts."""

import gc

# Collections are a large part of the time that torch takes to import.
gc.set_threshold(200_000)
