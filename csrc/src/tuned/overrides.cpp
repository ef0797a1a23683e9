// The switch between tuned kernels and PyTorch's.
#include "tuned/overrides.h"

#include <atomic>
#include <cstdlib>
#include <string_view>

#include "core/binding.h"

namespace gallop::tuned {
namespace {

// Operators may run before Go has looked at the variable, so it is read here too.
std::atomic<bool> is_enabled{[] {
  const char* setting = std::getenv("GALLOP_KERNELS");
  return setting == nullptr || std::string_view(setting) != "pytorch";
}()};

struct Silence final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

const Definitions kTunedFunctions{
    [] { define("tuned.enable", [](bool on) { return is_enabled.exchange(on); }); }};

}  // namespace

bool enabled() { return is_enabled.load(std::memory_order_relaxed); }

Overrides::Overrides(void (*replace)(torch::Library&)) {
  // Never destroyed: another thread may be in a kernel while the process exits.
  static auto* aten =
      new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CPU, __FILE__, __LINE__);
  Silence silence;  // libtorch warns of a kernel that replaces another
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  replace(*aten);
}

}  // namespace gallop::tuned
