#include "memory.h"

#include <c10/core/InferenceMode.h>

#include <cstring>
#include <map>
#include <mutex>

#include "streams.h"

namespace simulator {
namespace {

constexpr size_t kAlignment = 64;

char* allocateAligned(size_t size) {
  return static_cast<char*>(std::aligned_alloc(kAlignment, (size / kAlignment + 1) * kAlignment));
}

struct Block {
  Block(size_t size, c10::Stream home) : data(allocateAligned(size)), size(size), home(home) {
    spoil();
  }
  Block(const Block&) = delete;
  ~Block() { std::free(data); }

  // These bytes are NaN in every floating-point type.
  void spoil() { std::memset(data, 0xff, size); }

  char* const data;
  const size_t size;
  const c10::Stream home;
  std::atomic<bool> used_elsewhere = false;
  std::atomic<bool> recorded = false;
};

using BlockPtr = std::shared_ptr<Block>;

class DeviceAllocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    startCurrentDevice();
    const c10::Stream stream = currentStream(c10::kCUDA);
    take(stream.device_index(), static_cast<int64_t>(size));
    auto* block = new BlockPtr(std::make_shared<Block>(size, stream));
    const std::lock_guard lock(mutex_);
    blocks_[(*block)->data] = *block;
    return {(*block)->data, block, release, stream.device()};
  }

  void copy_data(void*, const void*, size_t) const override {
    TORCH_CHECK(false, "the simulated GPU has no copy-on-write");
  }

  bool initialized() override { return true; }

  void emptyCache(c10::MempoolId_t) override {
    const std::lock_guard lock(mutex_);
    for (auto& [device, use] : uses_) use.reserved.current = use.allocated.current;
  }

  void recordStream(const c10::DataPtr& memory, c10::Stream) override {
    if (const auto* block = memory.cast_context<BlockPtr>(release)) (*block)->recorded = true;
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    constexpr auto kAll = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    const std::lock_guard lock(mutex_);
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[kAll] = uses_[device].allocated;
    stats.reserved_bytes[kAll] = uses_[device].reserved;
    return stats;
  }

  void resetAccumulatedStats(c10::DeviceIndex) override {}

  void resetPeakStats(c10::DeviceIndex device) override {
    const std::lock_guard lock(mutex_);
    uses_[device].allocated.reset_peak();
    uses_[device].reserved.reset_peak();
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    const std::lock_guard lock(mutex_);
    return {std::max<int64_t>(0, limit_ - uses_[device].reserved.current), limit_};
  }

  int64_t exchangeLimit(int64_t bytes) {
    const std::lock_guard lock(mutex_);
    return std::exchange(limit_, bytes);
  }

  // A kernel knows only an address, which a storage may have borrowed from another.
  BlockPtr blockAt(const void* address) {
    const std::lock_guard lock(mutex_);
    const auto found = blocks_.find(address);
    return found != blocks_.end() ? found->second : nullptr;
  }

  static void release(void* context);

 private:
  struct Use {
    c10::CachingAllocator::Stat allocated;
    c10::CachingAllocator::Stat reserved;
  };

  void take(c10::DeviceIndex device, int64_t size) {
    const std::lock_guard lock(mutex_);
    Use& use = uses_[device];
    TORCH_CHECK_WITH(OutOfMemoryError, size <= limit_ - use.allocated.current,
                     "CUDA out of memory. Tried to allocate ", size, " bytes, with ",
                     use.allocated.current, " of ", limit_, " in use");
    use.allocated.increase(size);
    use.reserved.increase(std::max<int64_t>(0, use.allocated.current - use.reserved.current));
  }

  std::mutex mutex_;
  std::map<c10::DeviceIndex, Use> uses_;
  std::map<const void*, BlockPtr> blocks_;
  int64_t limit_ = int64_t{8} << 30;
};

DeviceAllocator& gpu_memory = *new DeviceAllocator;

void DeviceAllocator::release(void* context) {
  const std::unique_ptr<BlockPtr> owner(static_cast<BlockPtr*>(context));
  const BlockPtr& block = *owner;
  if (block->used_elsewhere && !block->recorded) enqueue(block->home, [block] { block->spoil(); });
  const std::lock_guard lock(gpu_memory.mutex_);
  gpu_memory.uses_[block->home.device_index()].allocated.decrease(block->size);
  gpu_memory.blocks_.erase(block->data);
}

class PinnedAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    char* data = allocateAligned(size);
    const std::lock_guard lock(mutex_);
    sizes_[data] = size;
    return {data, data, release, c10::kCPU};
  }

  void copy_data(void* target, const void* source, size_t count) const override {
    default_copy_data(target, source, count);
  }

  bool holds(const char* address) {
    const std::lock_guard lock(mutex_);
    const auto after = sizes_.upper_bound(address);
    return after != sizes_.begin() && address <= std::prev(after)->first + std::prev(after)->second;
  }

 private:
  static void release(void* data);

  std::mutex mutex_;
  std::map<const char*, size_t> sizes_;
};

PinnedAllocator& pinned_memory = *new PinnedAllocator;

void PinnedAllocator::release(void* data) {
  const std::lock_guard lock(pinned_memory.mutex_);
  pinned_memory.sizes_.erase(static_cast<char*>(data));
  std::free(data);
}

}  // namespace

c10::DeviceAllocator& deviceAllocator() { return gpu_memory; }

c10::Allocator& pinnedAllocator() { return pinned_memory; }

bool isPinned(const void* address) {
  return pinned_memory.holds(static_cast<const char*>(address));
}

int64_t exchangeMemoryLimit(int64_t bytes) { return gpu_memory.exchangeLimit(bytes); }

at::Tensor hostView(const at::Tensor& tensor, c10::Stream stream) {
  const BlockPtr block = gpu_memory.blockAt(tensor.storage().data());
  TORCH_CHECK(block != nullptr, "this CUDA tensor has no memory on a simulated GPU");
  if (stream != block->home) block->used_elsewhere = true;
  c10::DataPtr memory(
      block->data, new BlockPtr(block), [](void* kept) { delete static_cast<BlockPtr*>(kept); },
      c10::kCPU);
  c10::Storage storage(c10::Storage::use_byte_size_t(), block->size, std::move(memory));
  const c10::InferenceMode ordinary(false);
  const at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                    tensor.storage_offset());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

}  // namespace simulator
