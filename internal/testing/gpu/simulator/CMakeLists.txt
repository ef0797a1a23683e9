# Builds a runtime for tests that has simulated GPUs: a libgallop.so that loads the real shim, which
# must be built on a CPU libtorch, and gives that libtorch a CUDA device.
#
#   cmake -S . -B DIR -DSHIM=<the real runtime's folder> -DLIBTORCH=<its libtorch> && cmake --build DIR
#   GALLOP_RUNTIME=DIR ...
cmake_minimum_required(VERSION 3.18)
project(gallop_simulator LANGUAGES CXX)

set(SHIM "" CACHE PATH "The folder of the real libgallop.so")
set(LIBTORCH "${SHIM}/libtorch" CACHE PATH "The libtorch that it was built on")
if(EXISTS "${LIBTORCH}/lib/libtorch_cuda.so")
  message(FATAL_ERROR "${LIBTORCH} is a CUDA build, and has a CUDA device already")
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(simulator MODULE ${sources})
set_target_properties(simulator PROPERTIES
  OUTPUT_NAME gallop
  UNITY_BUILD ON
  UNITY_BUILD_BATCH_SIZE 5
  CXX_STANDARD 20
  CXX_STANDARD_REQUIRED ON
  CXX_SCAN_FOR_MODULES OFF
  CXX_VISIBILITY_PRESET hidden
  BUILD_RPATH "${SHIM};${LIBTORCH}/lib")
target_compile_definitions(simulator PRIVATE NDEBUG USE_DISTRIBUTED)
target_compile_options(simulator PRIVATE -O1 -Wall -Wextra -Werror)
target_include_directories(simulator PRIVATE ../../../../csrc/src)
target_include_directories(simulator SYSTEM PRIVATE
  "${LIBTORCH}/include" "${LIBTORCH}/include/torch/csrc/api/include")
target_link_options(simulator PRIVATE LINKER:--disable-new-dtags LINKER:--no-as-needed LINKER:-z,defs)
target_link_libraries(simulator PRIVATE
  "${SHIM}/libgallop.so" "${LIBTORCH}/lib/libtorch_cpu.so" "${LIBTORCH}/lib/libc10.so")
