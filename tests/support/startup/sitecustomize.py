"""Runs first in each Python process that a test starts."""

import gc
import sys

# Collections are a large part of the time that torch takes to import.
gc.set_threshold(200_000)

# Unbuffered, Python writes a line in pieces, and another rank's output can come between them.
for stream in (sys.stdout, sys.stderr):
    if stream and stream.write_through:
        stream.reconfigure(line_buffering=True, write_through=False)
