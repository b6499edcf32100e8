cmake_minimum_required(VERSION 3.26...4.1)
project(jaxgemm LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             OPTIONAL_COMPONENTS Development.SABIModule)
find_package(nanobind CONFIG REQUIRED)

# The headers of XLA's FFI and of the CUDA driver come from wheels, so no toolkit is needed.
function(wheel_include_dir variable distribution header)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
      "import importlib.metadata as m; print(next(str(f.locate()).removesuffix('${header}') for f in m.files('${distribution}') if f.match('include/${header}')))"
    OUTPUT_VARIABLE directory OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${directory}" PARENT_SCOPE)
endfunction()
wheel_include_dir(XLA_INCLUDE_DIR jaxlib xla/ffi/api/ffi.h)
wheel_include_dir(CUDA_INCLUDE_DIR nvidia-cuda-runtime cuda.h)

nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS
  ffi/driver.cc ffi/kernel.cc ffi/module.cc ffi/program.cc ffi/tensor_map.cc)
target_include_directories(_native SYSTEM PRIVATE "${XLA_INCLUDE_DIR}" "${CUDA_INCLUDE_DIR}")
target_compile_options(_native PRIVATE -Wall -Wextra)
target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS})

install(TARGETS _native LIBRARY DESTINATION jaxgemm/runtime)
