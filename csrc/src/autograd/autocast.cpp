// Autocast, as a guard on libtorch's thread-local state.
#include <ATen/autocast_mode.h>

#include "core/binding.h"

namespace gallop::autograd {
namespace {

namespace autocast = at::autocast;

// libtorch's autocast knows no fp8. That mode is bf16 plus a mark, which is kept as the autocast
// dtype of a device type that has no autocast, so that at::ThreadLocalState carries it along.
constexpr at::DeviceType kMarkHolder = at::DeviceType::OPENGL;

// libtorch's cache of cast weights stays off. It knows a weight only by its address, so it serves
// stale casts after an update, after a no-grad forward and inside a scope of another dtype.
class Autocast {
 public:
  Autocast(at::DeviceType device, at::ScalarType dtype)
      : device_(device),
        enabled_(autocast::is_autocast_enabled(device)),
        cached_(autocast::is_autocast_cache_enabled()),
        dtype_(autocast::get_autocast_dtype(device)),
        mark_(autocast::get_autocast_dtype(kMarkHolder)) {
    autocast::set_autocast_enabled(device, dtype != at::kFloat);
    autocast::set_autocast_cache_enabled(false);
    autocast::set_autocast_dtype(kMarkHolder, dtype);
    if (dtype != at::kFloat) {
      autocast::set_autocast_dtype(device, dtype == at::kHalf ? at::kHalf : at::kBFloat16);
    }
  }
  ~Autocast() {
    autocast::set_autocast_enabled(device_, enabled_);
    autocast::set_autocast_cache_enabled(cached_);
    autocast::set_autocast_dtype(device_, dtype_);
    autocast::set_autocast_dtype(kMarkHolder, mark_);
  }

 private:
  at::DeviceType device_;
  bool enabled_, cached_;
  at::ScalarType dtype_, mark_;
};

at::ScalarType current(at::DeviceType device) {
  if (!autocast::is_autocast_available(device) || !autocast::is_autocast_enabled(device)) {
    return at::kFloat;
  }
  const at::ScalarType dtype = autocast::get_autocast_dtype(device);
  const bool marked = autocast::get_autocast_dtype(kMarkHolder) == at::kFloat8_e4m3fn;
  return marked && dtype == at::kBFloat16 ? at::kFloat8_e4m3fn : dtype;
}

const Definitions kAutocastFunctions{[] {
  define("autocast.enter", [](at::Device device, at::ScalarType dtype) {
    if (dtype == at::kFloat && !autocast::is_autocast_available(device.type())) {
      return std::shared_ptr<Autocast>();
    }
    return std::make_shared<Autocast>(device.type(), dtype);
  });
  define("autocast.current", [](at::Device device) { return current(device.type()); });
}};

}  // namespace
}  // namespace gallop::autograd
