// Tells which tensors have been written to since a moment, without reading their elements.
#include <ATen/core/Tensor.h>

#include "compat/tensors.h"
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
  using Stamp = std::pair<int64_t, uintptr_t>;

  struct Entry {
    Weak tensor;
    Stamp marked;
  };

  static Stamp stamp(const Weak& weak) {
    const at::Tensor tensor(weak.lock());
    if (!tensor.defined() || !tensor.has_storage() || tensor.is_inference()) return {};
    return {compat::version_of(tensor), compat::storage_identity_of(tensor)};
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
