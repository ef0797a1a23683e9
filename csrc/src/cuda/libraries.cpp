// Loads the CUDA libraries that others open by name while they run.
//
// cuDNN compiles attention kernels with NVRTC, which opens its built-in functions in turn. NVIDIA's
// wheels put these where the dynamic loader does not look, so `import torch` loads them beforehand,
// and a program without Python must do the same.
#include "cuda/libraries.h"

#include <dlfcn.h>
#include <fnmatch.h>

#include <filesystem>

#include "core/binding.h"

namespace gallop::cuda {
namespace {

// Returns the first library that matches, or null. It lies beside libcudart, except among CUDA 12's
// wheels, where each `package` has a folder of its own.
void* open_beside_cudart(const std::string& package, const std::string& pattern) {
  Dl_info cudart;
  const void* symbol = dlsym(RTLD_DEFAULT, "cudaRuntimeGetVersion");
  if (symbol == nullptr || dladdr(symbol, &cudart) == 0) return nullptr;
  const auto beside = std::filesystem::path(cudart.dli_fname).parent_path();
  for (const auto& folder : {beside, beside / "../.." / package / "lib"}) {
    std::error_code absent;
    for (const auto& file : std::filesystem::directory_iterator(folder, absent)) {
      if (fnmatch(pattern.c_str(), file.path().filename().c_str(), 0) == 0) {
        return dlopen(file.path().c_str(), RTLD_LAZY | RTLD_LOCAL);
      }
    }
  }
  return nullptr;
}

template <class... Args>
int call_in(void* library, const char* name, Args... args) {
  void* function = dlsym(library, name);
  TORCH_CHECK(function != nullptr, "NVRTC has no ", name);
  return reinterpret_cast<int (*)(Args...)>(function)(args...);
}

// Compiles a kernel as cuDNN would, which needs no GPU, and returns NVRTC's version.
std::string check_nvrtc() {
  int cuda_version = 0;
  call_in(RTLD_DEFAULT, "cudaRuntimeGetVersion", &cuda_version);
  const std::string name = c10::str("libnvrtc.so.", cuda_version / 1000);
  void* nvrtc = dlopen(name.c_str(), RTLD_LAZY | RTLD_LOCAL);
  TORCH_CHECK(nvrtc != nullptr, dlerror());

  void* program = nullptr;
  call_in(nvrtc, "nvrtcCreateProgram", &program, "__global__ void set(float* x) { *x = 1; }",
          "check.cu", 0, nullptr, nullptr);
  const int failed = call_in(nvrtc, "nvrtcCompileProgram", program, 0, nullptr);
  size_t size = 1;
  call_in(nvrtc, "nvrtcGetProgramLogSize", program, &size);
  std::string log(size, '\0');
  call_in(nvrtc, "nvrtcGetProgramLog", program, log.data());
  call_in(nvrtc, "nvrtcDestroyProgram", &program);
  TORCH_CHECK(failed == 0, "NVRTC cannot compile a kernel: ", log.c_str());

  int major = 0;
  int minor = 0;
  call_in(nvrtc, "nvrtcVersion", &major, &minor);
  return c10::str(major, ".", minor);
}

const Definitions kLibrariesFunctions{[] { define("cuda.check_nvrtc", check_nvrtc); }};

}  // namespace

// One that is not found may still be on the system's path. `gallop doctor` tells.
void preload_libraries() {
  open_beside_cudart("cuda_nvrtc", "libnvrtc.so.*[0-9]");
  open_beside_cudart("cuda_nvrtc", "libnvrtc-builtins.so.*[0-9]");
  open_beside_cudart("nvjitlink", "libnvJitLink.so.*[0-9]");
}

}  // namespace gallop::cuda
