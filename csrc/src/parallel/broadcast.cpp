// Copies rank 0's parameters and buffers to the other ranks, the small ones in batches.
#include <ATen/ops/empty.h>

#include "core/binding.h"
#include "dist/communicator.h"

namespace gallop::parallel {
namespace {

// Sends tensors of one device as one flat buffer.
void broadcast_coalesced(dist::Communicator& group, std::string_view purpose,
                         c10::ArrayRef<at::Tensor> tensors, size_t bytes) {
  const auto send = [&](const at::Tensor& t) {
    group.run(group.update_request(purpose, GALLOP_BROADCAST, {t}));
  };
  if (tensors.size() == 1) return send(tensors[0]);
  const at::Tensor flat =
      at::empty({static_cast<int64_t>(bytes)}, at::device(tensors[0].device()).dtype(at::kByte));
  if (group.rank() != 0) send(flat);
  int64_t offset = 0;
  for (const at::Tensor& t : tensors) {
    const dist::Staged staged(t, t.device());
    const at::Tensor own = dist::as_bytes(staged.dense());
    const at::Tensor place = flat.narrow(0, offset, own.numel());
    offset += own.numel();
    if (group.rank() == 0) {
      place.copy_(own);
    } else {
      own.copy_(place);
      staged.write_back();
    }
  }
  if (group.rank() == 0) send(flat);
}

void broadcast(dist::GroupRef group, const std::string& purpose, const dist::Tensors& tensors) {
  constexpr size_t kMostBytes = 16 << 20;
  dist::Tensors batch;
  size_t bytes = 0;
  for (const at::Tensor& t : tensors) {
    if (!batch.empty() && (t.device() != batch[0].device() || bytes + t.nbytes() > kMostBytes)) {
      broadcast_coalesced(*group, purpose, batch, bytes);
      batch.clear();
      bytes = 0;
    }
    // This keeps the version, or a graph that saved a buffer could not be differentiated later.
    batch.push_back(t.variable_data());
    bytes += t.nbytes();
  }
  if (!batch.empty()) broadcast_coalesced(*group, purpose, batch, bytes);
}

const Definitions kBroadcastFunctions{[] { define("ddp.broadcast", broadcast); }};

}  // namespace
}  // namespace gallop::parallel
