"""The tests of functors, apart from any GEMM."""
