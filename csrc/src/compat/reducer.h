// c10d::Reducer, which PyTorch means to be used by DistributedDataParallel alone.
#pragma once

#include <memory>
#include <torch/csrc/distributed/c10d/reducer.hpp>
#include <type_traits>
#include <utility>
#include <vector>

namespace gallop::compat {

// Reaches the protected members that hold the layout of the buckets.
class Reducer : public c10d::Reducer {
 public:
  using c10d::Reducer::Reducer;

  // Keeps the present layout. Until it has rebuilt its buckets, a reducer records the order of the
  // gradients in every pass.
  void fix_buckets() { has_rebuilt_bucket_ = true; }

  // Drops the order recorded so far, so that the rebuild follows the next pass.
  void forget_order() {
    rebuilt_params_.clear();
    rebuilt_param_indices_.clear();
  }

  // Whether `grad` is a view of the bucket that the reducer's parameter `index` belongs to.
  bool in_bucket(size_t index, const at::Tensor& grad) const {
    return grad.is_alias_of(buckets_[variable_locators_[index].bucket_index].gradients);
  }
};

// Takes the 11 arguments of the constructor in 2.10. Later versions also want a list of bucket
// sizes, where an empty one means "use the two limits".
template <class... Args>
std::unique_ptr<Reducer> make_reducer(Args&&... args) {
  if constexpr (std::is_constructible_v<Reducer, Args...>) {
    return std::make_unique<Reducer>(std::forward<Args>(args)...);
  } else {
    return std::make_unique<Reducer>(std::forward<Args>(args)..., std::vector<int64_t>());
  }
}

}  // namespace gallop::compat
