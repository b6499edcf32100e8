// Comes before a generated source: turns CUDA's keywords into host C++, and calls the kernel.
// Like NVRTC, a kernel sees no standard library, which also keeps its compilation short.
#pragma once

#define __device__
#define __host__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)

namespace jaxgemm::emu {

template <class... Parameters>
constexpr int parameter_count(void (*)(Parameters...)) {
  return sizeof...(Parameters);
}

// Like the driver, reads as many bytes of each argument as its parameter has.
template <class... Parameters>
void call(void (*kernel)(Parameters...), void* const* arguments) {
  struct Call {
    Call(void (*kernel)(Parameters...), const Parameters&... values) { kernel(values...); }
  };
  Call{kernel, *static_cast<const Parameters*>(*arguments++)...};  // Braces evaluate in order.
}

}  // namespace jaxgemm::emu

#define EMU_EXPORT extern "C" __attribute__((visibility("default")))
#define EMU_ENTRY(kernel)                                                                \
  EMU_EXPORT int emu_parameter_count() { return jaxgemm::emu::parameter_count(kernel); } \
  EMU_EXPORT void emu_kernel(void* const* arguments) { jaxgemm::emu::call(kernel, arguments); }
