"""Terms that are not linear in fixed columns: kernels with a learned width, and networks."""
