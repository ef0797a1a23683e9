// Gives each rank the averaged gradient of its own shard of the parameters, and afterwards gives
// every rank the shards that the others have updated. This is stage 2 of ZeRO: a rank holds all the
// weights, but only its part of the gradients and of the optimizer's state.
//
// Parameters are laid end to end in buckets, since a collective for each would be slow. A bucket's
// flat buffer is split into one equal chunk a rank, wherever the parameters' bounds fall, and is
// reduce-scattered. An optimizer that looks at whole tensors cannot work on such shards. Then each
// parameter has one owner, and a bucket is reduced to its owner and broadcast from there.
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/mul.h>

#include <algorithm>
#include <numeric>

#include "compat/tensors.h"
#include "core/binding.h"
#include "parallel/synchronizer.h"

namespace gallop::parallel {
namespace {

// The owner of a bucket of which every rank has an equal chunk.
constexpr int kEveryone = -1;

// Parameters that travel end to end in one flat buffer, which exists only while it travels.
struct Bucket {
  int owner;
  bool trainable;  // When it was laid out. Frozen parameters are kept apart, so as not to travel.
  at::TensorOptions options;
  Indices parameters = {};
  int64_t length = 0;
  int64_t begin = 0;  // This rank's chunk of the flat buffer.
  int64_t end = 0;

  bool reduced = false;  // Ever, so its parameters may have been updated.
  int active = 0;        // How many of its parameters are,
  int waiting = 0;       // and how many of those have not been ready in this pass.
  at::Tensor flat = {};
  at::Tensor chunk = {};  // This rank's part of the average.
};

// Where one parameter lies in its bucket.
struct Placement {
  size_t bucket = 0;
  int64_t offset = 0;  // In the flat buffer.
  bool active = false;
  int64_t begin = 0;  // This rank's elements,
  int64_t end = 0;
  at::Tensor shard;  // and what its optimizer updates: a leaf that shares their memory.
};

class Shards : public Synchronizer {
 public:
  // `elementwise` says whether the optimizer treats each element on its own, so that one
  // parameter may be split between ranks.
  Shards(Spec given, bool elementwise)
      : Synchronizer(std::move(given)), placements_(spec().parameters.size()) {
    lay_out(elementwise);
    for (Bucket& bucket : buckets_) divide(bucket);
  }

  // For each parameter: this rank's shard or none, its first element, and whether it is split.
  void describe(core::Writer& out) const {
    for (const Placement& m : placements_) {
      out.write(std::tuple(m.shard, m.begin, buckets_[m.bucket].owner == kEveryone));
    }
  }

  void gather_parameters() {
    for (const Bucket& bucket : buckets_) {
      if (bucket.reduced) gather(bucket);
    }
  }

 private:
  int rank() const { return communicator().rank(); }
  int ranks() const { return communicator().size(); }
  const at::Tensor& parameter(size_t index) const { return spec().parameters[index]; }

  size_t index_of(const Bucket& bucket) const { return &bucket - buckets_.data(); }
  std::string name_of(const Bucket& bucket) const {
    return "bucket " + std::to_string(index_of(bucket) + 1);
  }

  void lay_out(bool elementwise) {
    // Whole parameters go, largest first, to the rank that has least so far. The layout depends on
    // the model alone, so every rank computes the same one.
    std::vector<int> owners(placements_.size(), kEveryone);
    Indices by_size(placements_.size());
    std::iota(by_size.begin(), by_size.end(), 0);
    std::ranges::stable_sort(by_size, std::greater(), [&](size_t i) {
      return std::pair(parameter(i).requires_grad(), parameter(i).nbytes());
    });
    std::vector<size_t> loads(ranks());
    for (const size_t i : by_size) {
      const at::Tensor& p = parameter(i);
      if (elementwise && p.numel() > 1 && p.is_contiguous()) continue;
      owners[i] = static_cast<int>(std::ranges::min_element(loads) - loads.begin());
      loads[owners[i]] += p.nbytes();
    }

    // The last parameter comes first, as gradients tend to.
    for (size_t i = placements_.size(); i-- > 0;) {
      const at::Tensor& p = parameter(i);
      auto bucket = std::ranges::find_if(buckets_, [&](const Bucket& b) {
        return b.owner == owners[i] && b.trainable == p.requires_grad() &&
               b.options.dtype() == p.dtype() && b.options.device() == p.device() &&
               static_cast<size_t>(b.length) * p.element_size() < spec().bucket_bytes;
      });
      if (bucket == buckets_.end()) {
        bucket = buckets_.insert(bucket, Bucket{owners[i], p.requires_grad(), p.options()});
      }
      bucket->parameters.push_back(i);
      placements_[i].offset = bucket->length;
      bucket->length += p.numel();
    }
    // Buckets are reduced in order, so put first those that fill first.
    std::ranges::stable_sort(buckets_, std::greater(),
                             [](const Bucket& b) { return b.parameters.back(); });
  }

  // Pads a split bucket to a multiple of the ranks, and finds this rank's shard of each parameter.
  void divide(Bucket& bucket) {
    const bool split = bucket.owner == kEveryone;
    if (split) {
      const int64_t each = (bucket.length + ranks() - 1) / ranks();
      bucket.length = each * ranks();
      bucket.begin = each * rank();
      bucket.end = bucket.begin + each;
    } else if (bucket.owner == rank()) {
      bucket.end = bucket.length;
    }
    for (const size_t i : bucket.parameters) {
      Placement& m = placements_[i];
      const at::Tensor& p = parameter(i);
      m.bucket = index_of(bucket);
      m.begin = std::clamp<int64_t>(bucket.begin - m.offset, 0, p.numel());
      m.end = std::clamp<int64_t>(bucket.end - m.offset, 0, p.numel());
      if (split ? m.begin == m.end : bucket.owner != rank()) continue;
      m.shard = (split ? p.detach().view(-1).slice(0, m.begin, m.end) : p).detach();
      m.shard.requires_grad_(p.is_floating_point() || p.is_complex());
    }
  }

  at::Tensor place_of(size_t index, const at::Tensor& flat) const {
    const at::Tensor& p = parameter(index);
    return flat.narrow(0, placements_[index].offset, p.numel()).view(p.sizes());
  }

  // `chunk` is this rank's chunk of a flat buffer.
  at::Tensor place_of_shard(const Placement& m, const at::Tensor& chunk) const {
    return chunk.narrow(0, m.offset + m.begin - buckets_[m.bucket].begin, m.end - m.begin)
        .view(m.shard.sizes());
  }

  void check_in_place(size_t index) const {
    const at::Tensor& shard = placements_[index].shard;
    TORCH_CHECK(!shard.defined() || shard.is_alias_of(parameter(index)), "parameter ",
                spec().names[index], " of ", spec().model,
                " was moved or converted after its optimizer was prepared; do that before");
  }

  void select(const Indices& active) override {
    for (Bucket& bucket : buckets_) bucket.active = 0;
    for (Placement& m : placements_) m.active = false;
    for (const size_t i : active) {
      check_in_place(i);
      placements_[i].active = true;
      ++buckets_[placements_[i].bucket].active;
    }
  }

  void open() override {
    for (Bucket& bucket : buckets_) {
      bucket.waiting = bucket.active;
      bucket.flat.reset();
      bucket.chunk.reset();
    }
    next_ = 0;
    in_flight_.reset();
  }

  void ready(size_t index) override {
    Bucket& bucket = buckets_[placements_[index].bucket];
    if (!bucket.flat.defined()) allocate_flat(bucket);
    at::Tensor place = place_of(index, bucket.flat);
    // Taking the gradient from its parameter frees it as soon as it is copied.
    if (const at::Tensor grad = std::exchange(parameter(index).mutable_grad(), {});
        !grad.defined()) {
      place.zero_();
    } else {
      // The same multiplication as c10d::Reducer's.
      at::mul_out(place, grad.is_sparse() ? grad.to_dense() : grad.detach(), reciprocal_);
    }
    --bucket.waiting;
    // Buckets may fill in another order on another rank, so a full one waits for those before it.
    for (; next_ < buckets_.size() && buckets_[next_].waiting == 0; ++next_) {
      if (buckets_[next_].active > 0) reduce(buckets_[next_]);
    }
  }

  // ready() fills the places of active parameters, so only the rest and the padding are zeroed.
  void allocate_flat(Bucket& bucket) const {
    const size_t last = bucket.parameters.back();
    const int64_t filled = placements_[last].offset + parameter(last).numel();
    const bool full = bucket.active == static_cast<int>(bucket.parameters.size());
    bucket.flat = at::empty({bucket.length}, bucket.options);
    bucket.flat.slice(0, full ? filled : 0).zero_();
  }

  // One bucket travels at a time, which is what keeps whole gradients from piling up.
  void reduce(Bucket& bucket) {
    finish_reduction();
    at::Tensor flat = std::move(bucket.flat);
    if (spec().compression && flat.is_floating_point() && flat.element_size() > 2) {
      flat = flat.to(*spec().compression);
    }
    dist::Communicator& group = communicator();
    const std::string purpose = "gradients of " + name_of(bucket);
    if (bucket.owner == kEveryone) {
      bucket.chunk = at::empty({bucket.end - bucket.begin}, flat.options());
      in_flight_ =
          group.start(group.update_request(purpose, GALLOP_REDUCE_SCATTER, {bucket.chunk, flat}),
                      /*eager=*/true);
    } else {
      if (bucket.owner == rank()) bucket.chunk = flat;
      in_flight_ = group.start(
          group.update_request(purpose, GALLOP_REDUCE, {flat}, GALLOP_SUM, bucket.owner),
          /*eager=*/true);
    }
    bucket.reduced = true;
  }

  void finish_reduction() {
    if (in_flight_) std::exchange(in_flight_, {})->wait();
  }

  void close(const Indices& unused) override {
    finish_reduction();
    const c10::NoGradGuard no_grad;
    for (Bucket& bucket : buckets_) {
      if (!bucket.chunk.defined()) continue;
      const at::Tensor chunk = std::exchange(bucket.chunk, {}).to(bucket.options);
      for (const size_t i : bucket.parameters) {
        const Placement& m = placements_[i];
        if (!m.active || !m.shard.defined() || std::ranges::binary_search(unused, i)) continue;
        const at::Tensor averaged = place_of_shard(m, chunk);
        at::Tensor& grad = m.shard.mutable_grad();
        if (grad.defined()) {
          grad.add_(averaged);
        } else if (m.shard.strides() == averaged.strides()) {
          grad = averaged;
        } else {
          grad = at::empty_like(m.shard).copy_(averaged);  // Fused optimizers need equal strides.
        }
      }
    }
  }

  void gather(const Bucket& bucket) {
    const c10::NoGradGuard no_grad;
    const at::Tensor flat = at::empty({bucket.length}, bucket.options);
    const at::Tensor own = flat.slice(0, bucket.begin, bucket.end);
    for (const size_t i : bucket.parameters) {
      check_in_place(i);
      const Placement& m = placements_[i];
      if (m.shard.defined()) place_of_shard(m, own).copy_(m.shard);
    }
    dist::Communicator& group = communicator();
    const std::string purpose = "parameters of " + name_of(bucket);
    group.run(
        bucket.owner == kEveryone
            ? group.update_request(purpose, GALLOP_ALL_GATHER_INTO, {flat, own})
            : group.update_request(purpose, GALLOP_BROADCAST, {flat}, GALLOP_SUM, bucket.owner));
    for (const size_t i : bucket.parameters) {
      const Placement& m = placements_[i];
      if (m.end - m.begin < parameter(i).numel()) parameter(i).copy_(place_of(i, flat));
    }
  }

  const at::Tensor reciprocal_ = compat::wrap_number(1.0 / ranks());
  std::vector<Placement> placements_;
  std::vector<Bucket> buckets_;
  size_t next_ = 0;  // The first bucket that has not been sent in this pass.
  dist::WorkPtr in_flight_;
};

// Writes the synchronizer, and then what Shards::describe does.
void shard(GroupRef group, const std::string& model, const std::vector<std::string>& names,
           const Tensors& parameters, size_t bucket_bytes, gallop_search search,
           std::optional<at::ScalarType> compression, bool elementwise, core::Writer& out) {
  const auto shards = std::make_shared<Shards>(
      Spec{group, model, names, parameters, bucket_bytes, search, compression}, elementwise);
  // An empty pass attaches the hooks.
  shards->begin();
  shards->accumulate();
  out.write(std::shared_ptr<Synchronizer>(shards));
  shards->describe(out);
}

const Definitions kShardsFunctions{[] {
  define("ddp.shard", shard);
  define("ddp.gather_parameters", [](const std::vector<std::shared_ptr<Synchronizer>>& all) {
    for (const auto& shards : all) dynamic_cast<Shards&>(*shards).gather_parameters();
  });
}};

}  // namespace
}  // namespace gallop::parallel
