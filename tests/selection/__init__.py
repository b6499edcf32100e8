"""The choice of a kernel: the cost model and the tuning file."""
