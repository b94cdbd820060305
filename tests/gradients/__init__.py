"""A package, so that the ranks, which have tests/ on their path, can import these modules."""
