# Builds libgallop.so against one libtorch:
#
#   cmake -S . -B build -DLIBTORCH=<folder with include/ and lib/> && cmake --build build
#
# libtorch's own CMake package is not used, because for a CUDA build it insists on nvcc, which the
# shim does not need.
cmake_minimum_required(VERSION 3.18)
project(gallop_shim LANGUAGES CXX)

set(LIBTORCH "" CACHE PATH "A conda environment, an unpacked libtorch, or a wheel's torch folder")
option(GALLOP_WERROR "Treat warnings as errors" OFF)
option(GALLOP_BATCHES "Compile many files as one. Off, each file must compile alone" ON)
option(GALLOP_FOLDER_BATCHES "Make each folder a batch, which is quicker to build again" OFF)

if(NOT EXISTS "${LIBTORCH}/include/ATen/ATen.h" OR NOT EXISTS "${LIBTORCH}/lib/libtorch_cpu.so")
  message(FATAL_ERROR "LIBTORCH=${LIBTORCH} lacks include/ATen/ATen.h or lib/libtorch_cpu.so")
endif()

# The same hash as csrc.Hash in Go: a program refuses a shim built from other sources.
file(GLOB_RECURSE hashed CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" include/* src/*)
list(FILTER hashed EXCLUDE REGEX "/[._]") # as go:embed does
list(APPEND hashed CMakeLists.txt)
list(SORT hashed)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${hashed})
set(listing "")
foreach(name IN LISTS hashed)
  file(SHA256 "${CMAKE_CURRENT_SOURCE_DIR}/${name}" sum)
  string(APPEND listing "${name} ${sum}\n")
endforeach()
string(SHA256 hash "${listing}")
string(SUBSTRING "${hash}" 0 16 hash)
file(CONFIGURE OUTPUT source_hash.cpp CONTENT "extern const char kSourceHash[] = \"${hash}\";\n")

# simd/ compiles the same kernels for several kinds of processor, of which the shim calls only those
# that it finds it can run. The emulated ones serve tests, and optimising them would take long.
file(GLOB simd CONFIGURE_DEPENDS src/simd/*.cpp)
set_source_files_properties(${simd} PROPERTIES
  COMPILE_FLAGS "-ffp-contract=fast -fno-math-errno -Wno-psabi")
set_source_files_properties(src/simd/emulated.cpp PROPERTIES COMPILE_OPTIONS -O0)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(avx512_bf16 ${avx512} -mavx512bf16)
  foreach(kind avx2 avx512 avx512_bf16)
    set_source_files_properties(src/simd/${kind}.cpp PROPERTIES COMPILE_OPTIONS "${${kind}}")
  endforeach()
endif()

# libtorch's headers take far longer to compile than the other files, so those go in two batches of
# about equal work. Each folder is a namespace, so a name that is private to one file must be unique
# only in its folder.
file(GLOB sources CONFIGURE_DEPENDS src/*/*.cpp)
list(REMOVE_ITEM sources ${simd})
if(GALLOP_BATCHES)
  set(batches "")
  foreach(source IN LISTS sources)
    get_filename_component(folder "${source}" DIRECTORY)
    get_filename_component(folder "${folder}" NAME)
    if(GALLOP_FOLDER_BATCHES)
      set(batch ${folder})
    elseif(folder MATCHES "^(cuda|dist|fsdp|lazy|parallel)$")
      set(batch distributed)
    else()
      set(batch tensors)
    endif()
    get_filename_component(name "${source}" NAME)
    string(APPEND includes_${batch} "#include \"${folder}/${name}\"\n")
    list(APPEND batches ${batch})
  endforeach()
  list(REMOVE_DUPLICATES batches)
  set(sources "")
  foreach(batch IN LISTS batches)
    file(CONFIGURE OUTPUT ${batch}.cpp CONTENT "${includes_${batch}}")
    list(APPEND sources "${CMAKE_CURRENT_BINARY_DIR}/${batch}.cpp")
  endforeach()
endif()

# The small files come first: set-up times one of them to tell how long the rest will take.
add_library(gallop SHARED ${simd} "${CMAKE_CURRENT_BINARY_DIR}/source_hash.cpp" ${sources})
set_target_properties(gallop PROPERTIES
  CXX_STANDARD 20
  CXX_STANDARD_REQUIRED ON
  CXX_SCAN_FOR_MODULES OFF
  CXX_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON
  # gallop setup puts a link beside the shim, so that an installation can move.
  BUILD_RPATH "$ORIGIN/libtorch/lib;${LIBTORCH}/lib")
# Without AT_PER_OPERATOR_HEADERS, many of libtorch's headers bring those of every operator.
target_compile_definitions(gallop PRIVATE
  NDEBUG USE_DISTRIBUTED USE_RPC USE_C10D_GLOO AT_PER_OPERATOR_HEADERS)
target_compile_options(gallop PRIVATE -O2 -Wall -Wextra $<$<BOOL:${GALLOP_WERROR}>:-Werror>)
target_include_directories(gallop PRIVATE include src)
target_include_directories(gallop SYSTEM PRIVATE
  "${LIBTORCH}/include" "${LIBTORCH}/include/torch/csrc/api/include" src/compat/gloo_stubs)

# An old-style rpath also covers libtorch's own dependencies, such as the newer libstdc++ beside it.
target_link_options(gallop PRIVATE LINKER:--disable-new-dtags LINKER:--no-as-needed)
# A symbol that this libtorch lacks must fail the load, which set-up tries, not its first call in a
# job. The linker cannot tell, since CUDA's come from whichever libcudart libtorch brings.
target_link_options(gallop PRIVATE LINKER:-z,now)
target_link_libraries(gallop PRIVATE
  "${LIBTORCH}/lib/libtorch_cpu.so" "${LIBTORCH}/lib/libc10.so" ${CMAKE_DL_LIBS})

if(EXISTS "${LIBTORCH}/lib/libtorch_cuda.so")
  # CUDA's headers: conda's place, a wheel's place, or an installed toolkit. NVIDIA's wheels leave
  # out crt/, which Triton's has.
  set(toolkit /usr/local/cuda)
  if(DEFINED ENV{CUDA_HOME})
    set(toolkit "$ENV{CUDA_HOME}")
  endif()
  file(GLOB cuda_includes "${LIBTORCH}/targets/*/include" "${LIBTORCH}/../nvidia/*/include"
    "${toolkit}/include" "${LIBTORCH}/../triton/backends/nvidia/include")
  find_file(cuda_crt crt/host_defines.h PATHS ${cuda_includes})
  if(NOT cuda_crt)
    message(FATAL_ERROR "${LIBTORCH} is a CUDA build, but CUDA's headers were not found. "
      "Set CUDA_HOME to a CUDA toolkit, or install cuda-cudart-dev, cuda-crt, libcublas-dev, "
      "libcusolver-dev and libcusparse-dev into its conda environment.")
  endif()
  find_file(nccl_header nccl.h PATHS ${cuda_includes} "${LIBTORCH}/include")
  if(NOT nccl_header)
    message(FATAL_ERROR "${LIBTORCH} is a CUDA build, but nccl.h was not found. Install the headers "
      "of the NCCL that it was built with, or name their folder in CMAKE_INCLUDE_PATH.")
  endif()
  get_filename_component(nccl_include "${nccl_header}" DIRECTORY)
  target_include_directories(gallop SYSTEM PRIVATE ${cuda_includes} "${nccl_include}"
    src/compat/cuda_stubs)
  target_compile_definitions(gallop PRIVATE GALLOP_CUDA USE_C10D_NCCL)
  target_link_libraries(gallop PRIVATE
    "${LIBTORCH}/lib/libtorch_cuda.so" "${LIBTORCH}/lib/libc10_cuda.so")
endif()
