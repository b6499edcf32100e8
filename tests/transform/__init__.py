"""Functions of whole programs: `accelerate`, `autotune`, `explain` and the remat policy."""
