"""Private. Compiles CUDA source and calls it from XLA. Knows nothing of GEMM."""
