"""The public operations on real kernels: on the emulator, or on the GPU."""
