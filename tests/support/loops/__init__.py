"""Training loops that are drawn from a seed, run on ranks, and compared with one process."""
