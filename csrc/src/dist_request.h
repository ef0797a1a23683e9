// One operation as a caller asks for it, checked before any other rank is involved.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "dist_call.h"

namespace gallop::dist {

using Tensors = std::vector<at::Tensor>;

struct Request {
  // `tensors` are: none for kBarrier; the output and the input for kAllGatherInto and
  // kReduceScatter; the output and, on the root, the parts for kScatter; the parts for kAllToAll;
  // otherwise one. Throws if the arguments cannot be right for member `rank` of `size`.
  Request(Kind kind, Tensors tensors, Op op, int64_t root, int rank, int size);

  Call call;
  Tensors tensors;
};

// A dense view of `tensor` on `device`, or a copy if there is no such view.
class Staged {
 public:
  Staged(const at::Tensor& tensor, c10::Device device);

  const at::Tensor& dense() const { return dense_; }
  bool copied() const { return !dense_.is_same(original_); }
  // Makes the original hold what dense() now does.
  void writeBack() const;

 private:
  at::Tensor original_;
  at::Tensor dense_;
};

// A dense tensor's memory as one row of bytes, which every transport can move whatever the dtype.
at::Tensor asBytes(const at::Tensor& dense);

}  // namespace gallop::dist
