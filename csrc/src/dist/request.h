// One operation as a caller asks for it, checked before any other rank is involved.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

#include <cstring>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <vector>

#include "compat/collectives.h"
#include "dist/call.h"

namespace gallop::dist {

using Tensors = std::vector<at::Tensor>;

struct Request {
  // `tensors` are: none for Barrier; the output and the input for AllGatherInto and ReduceScatter;
  // the output and, on the root, the parts for Scatter; the parts for AllToAll; otherwise one.
  // Throws if the arguments cannot be right for member `rank` of `size`.
  Request(Kind kind, Tensors tensors, Op op, int64_t root, int rank, int size);

  Call call;
  Tensors tensors;
  // One of the many calls that make up an update. On NCCL it goes into the Journal, and does not
  // wait for the other ranks' headers.
  bool in_update = false;
};

// A dense view of `tensor` on `device`, or a copy if there is no such view.
class Staged {
 public:
  Staged(const at::Tensor& tensor, c10::Device device);

  const at::Tensor& dense() const { return dense_; }
  // Makes the original hold what dense() now does.
  void write_back() const;

 private:
  at::Tensor original_;
  at::Tensor dense_;
};

// A dense tensor's memory as a flat tensor of bytes, which every transport can move whatever the
// dtype.
at::Tensor as_bytes(const at::Tensor& dense);

// A flat tensor of bytes with memory of its own.
at::Tensor copy_of(const void* data, size_t size);

// Returns every rank's values, end to end. All ranks bring equally many, and at least one. Only the
// first `each` bytes of a value travel, and the rest of it has the default.
template <typename T>
std::vector<T> all_gather_plain(c10d::Backend& gloo, const std::vector<T>& mine,
                                size_t each = sizeof(T)) {
  // gloo's thread may still use the tensors after a wait has failed, so they own their memory.
  const auto bytes = static_cast<int64_t>(mine.size() * each);
  const at::Tensor in = at::empty({bytes}, at::kByte);
  const at::Tensor out = at::empty({gloo.getSize() * bytes}, at::kByte);
  for (size_t i = 0; i < mine.size(); ++i)
    std::memcpy(in.data_ptr<uint8_t>() + i * each, &mine[i], each);
  compat::all_gather_into(gloo, out, in)->wait();
  std::vector<T> all(gloo.getSize() * mine.size());
  for (size_t i = 0; i < all.size(); ++i) {
    std::memcpy(static_cast<void*>(&all[i]), out.data_ptr<uint8_t>() + i * each, each);
  }
  return all;
}

}  // namespace gallop::dist
