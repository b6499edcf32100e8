// The XLA FFI handler that launches the kernel of router.cuh.
#include <cuda_runtime.h>

#include "router.cuh"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

static ffi::Error launch(cudaStream_t stream, ffi::BufferR2<ffi::BF16> x,
                         ffi::BufferR2<ffi::S8> weights, ffi::BufferR1<ffi::F32> scales,
                         ffi::ResultBufferR2<ffi::F32> out) {
  const int tokens = x.dimensions()[0], features = x.dimensions()[1];
  const int experts = scales.dimensions()[0];
  if (weights.dimensions()[0] != features || weights.dimensions()[1] != experts) {
    return ffi::Error::InvalidArgument("the weights must be features x experts");
  }
  if (experts > kExperts) return ffi::Error::InvalidArgument("too many experts for one tile");
  if (out->element_count() == 0) return ffi::Error::Success();

  const int blocks = (tokens + kTokens - 1) / kTokens;
  route<<<blocks, Logits::kThreads, 0, stream>>>(static_cast<const bf16*>(x.untyped_data()),
                                                 weights.typed_data(), scales.typed_data(),
                                                 out->typed_data(), tokens, features, experts);
  const cudaError_t status = cudaGetLastError();
  if (status != cudaSuccess) return ffi::Error::Internal(cudaGetErrorString(status));
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(Route, launch,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<cudaStream_t>>()
                                  .Arg<ffi::BufferR2<ffi::BF16>>()
                                  .Arg<ffi::BufferR2<ffi::S8>>()
                                  .Arg<ffi::BufferR1<ffi::F32>>()
                                  .Ret<ffi::BufferR2<ffi::F32>>());
