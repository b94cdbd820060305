"""What it takes the stand-in for a GPU to see: counts, held streams, and further GPUs."""
