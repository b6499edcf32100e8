"""The public CUDA interface, jaxgemm/block.cuh."""
