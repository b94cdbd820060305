"""perseusrun. It imports no torch and needs no MPI."""
