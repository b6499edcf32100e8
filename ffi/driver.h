// The CUDA driver, loaded on first use so that the module builds and imports without one.
#pragma once

#include <cuda.h>

#include <stdexcept>
#include <string>

namespace jaxgemm {

#define JAXGEMM_DRIVER_FUNCTIONS(X) \
  X(cuGetErrorName)                 \
  X(cuGetErrorString)               \
  X(cuDeviceGet)                    \
  X(cuDevicePrimaryCtxRetain)       \
  X(cuCtxPushCurrent)               \
  X(cuCtxPopCurrent)                \
  X(cuModuleLoadData)               \
  X(cuModuleGetFunction)            \
  X(cuFuncSetAttribute)             \
  X(cuTensorMapEncodeTiled)         \
  X(cuMemsetD8Async)                \
  X(cuLaunchKernelEx)

struct Driver {
#define JAXGEMM_DECLARE(name) decltype(&::name) name;
  JAXGEMM_DRIVER_FUNCTIONS(JAXGEMM_DECLARE)
#undef JAXGEMM_DECLARE
};

// Throws if there is no driver, or it is too old.
const Driver& driver();

// Throws unless `result` is success. `action` completes "could not ...".
void check(CUresult result, const char* action);

// Makes a context current for its lifetime.
class ContextScope {
 public:
  explicit ContextScope(CUcontext context);
  ~ContextScope();
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
};

}  // namespace jaxgemm
