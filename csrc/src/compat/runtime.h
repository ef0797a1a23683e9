// Parts of libtorch's runtime that the core of the shim builds on.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/core/List.h>
#include <c10/core/impl/alloc_cpu.h>
#include <dlfcn.h>

namespace gallop::compat {

// What libtorch's own CPU allocator calls. The memory is aligned for every kernel.
inline void* allocate_aligned(size_t size) { return c10::alloc_cpu(size); }
inline void free_aligned(void* memory) { c10::free_cpu(memory); }

// The dispatcher's list of any element type, which a schema gives only at run time.
using BoxedList = c10::impl::GenericList;

// The shim links no OpenMP runtime: it must use the one that libtorch brought, GNU's or LLVM's.
template <class Signature>
Signature* openmp(const char* name) {
  return reinterpret_cast<Signature*>(dlsym(RTLD_DEFAULT, name));
}

// Sets the calling thread's count alone, where at::set_num_threads sets the process's too.
inline void set_team_size(int size) {
  static auto* const set = openmp<void(int)>("omp_set_num_threads");
  if (set != nullptr) set(size);
}

// Releases the calling thread's OpenMP workers. Its next parallel region gets new ones.
inline void give_back_team() {
  static const bool llvm = openmp<int()>("kmp_get_blocktime") != nullptr;
  static auto* const pause = openmp<int(int)>("omp_pause_resource_all");
  const int size = at::get_num_threads();
  if (size == 1) return;
  if (llvm) {  // shrinking a team returns its workers to a shared pool
    set_team_size(1);
    set_team_size(size);
  } else if (pause != nullptr) {  // GNU's soft pause ends the calling thread's workers
    pause(1);
  }
}

}  // namespace gallop::compat
