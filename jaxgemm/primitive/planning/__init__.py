"""From the primitive's final shapes to a `Problem` and its kernels. `decision.py` is the entry."""
