// A GEMM that one block runs inside your own kernel. docs/cuda.md is its manual.
//
// This is the only public header, and what it defines in `jaxgemm::block` is the whole public
// interface. The other headers and namespaces may change in any release.
//
//   Matrix          a view of a matrix in global memory
//   Tile            a swizzled matrix in shared memory
//   Product         a float32 accumulator in the registers of the whole block
//   Pipeline        the shared memory through which a Product streams two Matrices
//   dynamic_shared  the block's dynamic shared memory, as a type of yours
//   Layout, bf16, f16
//
// Blocks have one dimension. A function that is marked *collective* must be called by all of a
// block's threads, with the same arguments, and it acts as __syncthreads() before and after.
#pragma once

#if __cplusplus < 202002L
#error "jaxgemm needs C++20: compile with -std=c++20"
#elif defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#error "jaxgemm needs Ampere or later: compile with -arch=sm_80 or above"
#else
#include "jaxgemm/block/api/matrix.cuh"
#include "jaxgemm/block/api/product.cuh"
#include "jaxgemm/block/api/shared_memory.cuh"
#include "jaxgemm/block/api/tile.cuh"
#endif
