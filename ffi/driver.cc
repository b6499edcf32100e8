#include "driver.h"

#include <dlfcn.h>

namespace jaxgemm {
namespace {

void* find_symbol(void* library, const char* name) {
  void* symbol = dlsym(library, name);
  if (symbol == nullptr) {
    throw std::runtime_error(std::string("the NVIDIA driver is too old: it lacks ") + name +
                             ". Install a driver for CUDA 12 or later.");
  }
  return symbol;
}

Driver load_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) {
    throw std::runtime_error(std::string("cannot load the NVIDIA driver (") + dlerror() +
                             "). Install it, or in a container pass the GPU through.");
  }
  Driver loaded;
  // cuda.h renames some functions with macros, so a name must expand before it is quoted.
#define JAXGEMM_QUOTE(name) #name
#define JAXGEMM_LOAD(name) \
  loaded.name = reinterpret_cast<decltype(loaded.name)>(find_symbol(library, JAXGEMM_QUOTE(name)));
  JAXGEMM_DRIVER_FUNCTIONS(JAXGEMM_LOAD)
  return loaded;
}

const char* cure_for(CUresult result) {
  switch (result) {
    case CUDA_ERROR_NO_BINARY_FOR_GPU:
      return " The program was lowered for another GPU: set jaxgemm.options(target=...) to this "
             "one, or leave it out.";
    case CUDA_ERROR_INVALID_IMAGE:
      return " If the driver is older than NVRTC, update it or install jaxgemm's cuda12 extra.";
    default:
      return "";
  }
}

}  // namespace

const Driver& driver() {
  static const Driver loaded = load_driver();
  return loaded;
}

void check(CUresult result, const char* action) {
  if (result == CUDA_SUCCESS) return;
  const char* name = nullptr;
  const char* text = nullptr;
  driver().cuGetErrorName(result, &name);
  driver().cuGetErrorString(result, &text);
  throw std::runtime_error(std::string("could not ") + action + ": " + (text ? text : "") + " (" +
                           (name ? name : std::to_string(result)) + ")." + cure_for(result));
}

ContextScope::ContextScope(CUcontext context) {
  check(driver().cuCtxPushCurrent(context), "enter the device's context");
}

ContextScope::~ContextScope() {
  CUcontext popped;
  driver().cuCtxPopCurrent(&popped);
}

}  // namespace jaxgemm
