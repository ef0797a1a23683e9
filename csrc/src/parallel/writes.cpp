// Tells which tensors have been written to since a moment, without reading their elements.
#include <ATen/core/Tensor.h>

#include "core/binding.h"

namespace gallop::parallel {
namespace {

class Writes {
 public:
  explicit Writes(const std::vector<at::Tensor>& tensors) {
    for (const at::Tensor& t : tensors) entries_.push_back({Weak(t.getIntrusivePtr()), {}});
    mark();
  }

  void mark() {
    for (Entry& entry : entries_) entry.marked = stamp(entry.tensor);
  }

  std::vector<int64_t> written() const {
    std::vector<int64_t> indices;
    for (size_t i = 0; i < entries_.size(); ++i) {
      if (stamp(entries_[i].tensor) != entries_[i].marked) indices.push_back(i);
    }
    return indices;
  }

 private:
  using Weak = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  // Writing in place raises the version. Moving or converting a parameter changes its storage.
  using Stamp = std::pair<uint32_t, const void*>;

  struct Entry {
    Weak tensor;
    Stamp marked;
  };

  static Stamp stamp(const Weak& weak) {
    const auto tensor = weak.lock();
    if (!tensor || !tensor->has_storage() || !tensor->version_counter().enabled()) return {};
    return {tensor->version_counter().current_version(),
            tensor->unsafe_storage().unsafeGetStorageImpl()};
  }

  std::vector<Entry> entries_;
};

const Definitions kWritesFunctions{[] {
  define("writes.watch",
         [](const std::vector<at::Tensor>& tensors) { return std::make_shared<Writes>(tensors); });
  define("writes.mark", [](const std::shared_ptr<Writes>& writes) { writes->mark(); });
  define("writes.list", [](const std::shared_ptr<Writes>& writes) { return writes->written(); });
}};

}  // namespace
}  // namespace gallop::parallel
