// Gives each rank the averaged gradient of its own share of the parameters, and afterwards gives
// every rank the shares that the others have updated.
#include <ATen/ScalarOps.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/mul.h>

#include <algorithm>
#include <numeric>

#include "ddp.h"

namespace gallop::ddp {
namespace {

using dist::Kind;

// The owner of a bucket of which every rank has an equal stretch.
constexpr int kEveryone = -1;

// Parameters that travel end to end in one row. The row exists only while it travels.
struct Bucket {
  int owner;
  bool trainable;  // When it was laid out. Frozen parameters are kept apart, so as not to travel.
  at::TensorOptions options;
  Indices members = {};
  int64_t length = 0;
  int64_t begin = 0;  // This rank's stretch of the row.
  int64_t end = 0;

  bool reduced = false;  // Ever, so its parameters may have been updated.
  int active = 0;
  int waiting = 0;
  at::Tensor row = {};
  at::Tensor stretch = {};  // Of the averaged row.
};

struct Member {
  size_t bucket = 0;
  int64_t offset = 0;  // In the row.
  bool active = false;
  int64_t begin = 0;  // This rank's elements,
  int64_t end = 0;
  at::Tensor share;  // and what its optimizer updates: a leaf that shares their memory.
};

class Shards : public Synchronizer {
 public:
  // The last argument says whether the optimizer treats each element on its own, so that one
  // parameter may be cut between ranks.
  explicit Shards(Reader& in) : Synchronizer(Spec(in)), members_(spec().parameters.size()) {
    layOut(in.read<bool>());
    for (Bucket& bucket : buckets_) divide(bucket);
  }

  // For each parameter: this rank's share or none, its first element, and whether it is cut.
  void describe(Writer& out) const {
    for (const Member& m : members_) {
      out.write(std::tuple(m.share, m.begin, buckets_[m.bucket].owner == kEveryone));
    }
  }

  void gatherParameters() {
    for (const Bucket& bucket : buckets_) {
      if (bucket.reduced) gather(bucket);
    }
  }

 private:
  int rank() const { return communicator().rank(); }
  int ranks() const { return communicator().size(); }
  const at::Tensor& parameter(size_t index) const { return spec().parameters[index]; }

  void layOut(bool elementwise) {
    std::vector<int> owners(members_.size(), kEveryone);
    Indices by_size(members_.size());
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
    for (size_t i = members_.size(); i-- > 0;) {
      const at::Tensor& p = parameter(i);
      auto bucket = std::ranges::find_if(buckets_, [&](const Bucket& b) {
        return b.owner == owners[i] && b.trainable == p.requires_grad() &&
               b.options.dtype() == p.dtype() && b.options.device() == p.device() &&
               static_cast<size_t>(b.length) * p.element_size() < spec().bucket_bytes;
      });
      if (bucket == buckets_.end()) {
        bucket = buckets_.insert(bucket, Bucket{owners[i], p.requires_grad(), p.options()});
      }
      bucket->members.push_back(i);
      members_[i].offset = std::exchange(bucket->length, bucket->length + p.numel());
    }
    // Buckets are reduced in order, so put first those that fill first.
    std::ranges::stable_sort(buckets_, std::greater(),
                             [](const Bucket& b) { return b.members.back(); });
  }

  void divide(Bucket& bucket) {
    const bool cut = bucket.owner == kEveryone;
    if (cut) {
      const int64_t each = (bucket.length + ranks() - 1) / ranks();
      bucket.length = each * ranks();
      bucket.begin = each * rank();
      bucket.end = bucket.begin + each;
    } else if (bucket.owner == rank()) {
      bucket.end = bucket.length;
    }
    for (const size_t i : bucket.members) {
      Member& m = members_[i];
      const at::Tensor& p = parameter(i);
      m.bucket = &bucket - buckets_.data();
      m.begin = std::clamp<int64_t>(bucket.begin - m.offset, 0, p.numel());
      m.end = std::clamp<int64_t>(bucket.end - m.offset, 0, p.numel());
      if (cut ? m.begin == m.end : bucket.owner != rank()) continue;
      m.share = (cut ? p.detach().view(-1).slice(0, m.begin, m.end) : p).detach();
      m.share.requires_grad_(p.is_floating_point() || p.is_complex());
    }
  }

  at::Tensor placeOf(size_t index, const at::Tensor& row) const {
    const at::Tensor& p = parameter(index);
    return row.narrow(0, members_[index].offset, p.numel()).view(p.sizes());
  }

  // `stretch` is this rank's stretch of a row.
  at::Tensor placeOfShare(const Member& m, const at::Tensor& stretch) const {
    return stretch.narrow(0, m.offset + m.begin - buckets_[m.bucket].begin, m.end - m.begin)
        .view(m.share.sizes());
  }

  void checkInPlace(size_t index) const {
    const at::Tensor& share = members_[index].share;
    TORCH_CHECK(!share.defined() || share.is_alias_of(parameter(index)), "parameter ",
                spec().names[index], " of ", spec().model,
                " was moved or converted after its optimizer was prepared; do that before");
  }

  void select(const Indices& active) override {
    for (Bucket& bucket : buckets_) bucket.active = 0;
    for (Member& m : members_) m.active = false;
    for (const size_t i : active) {
      checkInPlace(i);
      members_[i].active = true;
      ++buckets_[members_[i].bucket].active;
    }
  }

  void open() override {
    for (Bucket& bucket : buckets_) {
      bucket.waiting = bucket.active;
      bucket.row = bucket.stretch = at::Tensor();
    }
    next_ = 0;
    in_flight_.reset();
  }

  void ready(size_t index) override {
    Bucket& bucket = buckets_[members_[index].bucket];
    if (!bucket.row.defined()) allocateRow(bucket);
    at::Tensor place = placeOf(index, bucket.row);
    if (const at::Tensor grad = std::move(parameter(index).mutable_grad()); !grad.defined()) {
      place.zero_();
    } else {
      // The same multiplication as c10d::Reducer's.
      at::mul_out(place, grad.is_sparse() ? grad.to_dense() : grad.detach(), reciprocal_);
    }
    --bucket.waiting;
    for (; next_ < buckets_.size() && buckets_[next_].waiting == 0; ++next_) {
      if (buckets_[next_].active > 0) reduce(buckets_[next_]);
    }
  }

  void allocateRow(Bucket& bucket) const {
    const size_t last = bucket.members.back();
    const int64_t filled = members_[last].offset + parameter(last).numel();
    const bool full = bucket.active == static_cast<int>(bucket.members.size());
    bucket.row = at::empty({bucket.length}, bucket.options);
    bucket.row.slice(0, full ? filled : 0).zero_();
  }

  // One bucket travels at a time, which is what keeps whole gradients from piling up.
  void reduce(Bucket& bucket) {
    finishReduction();
    at::Tensor row = std::move(bucket.row);
    if (spec().compression && row.is_floating_point() && row.element_size() > 2) {
      row = row.to(*spec().compression);
    }
    dist::Communicator& group = communicator();
    if (bucket.owner == kEveryone) {
      bucket.stretch = at::empty({bucket.end - bucket.begin}, row.options());
      in_flight_ =
          group.start(group.updateRequest(Kind::kReduceScatter, {bucket.stretch, row}), true);
    } else {
      if (bucket.owner == rank()) bucket.stretch = row;
      in_flight_ =
          group.start(group.updateRequest(Kind::kReduce, {row}, dist::Op::kSum, bucket.owner),
                      /*eager=*/true);
    }
    bucket.reduced = true;
  }

  void finishReduction() {
    if (in_flight_) std::exchange(in_flight_, {})->wait();
  }

  void close(const Indices& unused) override {
    finishReduction();
    const c10::NoGradGuard no_grad;
    for (Bucket& bucket : buckets_) {
      if (!bucket.stretch.defined()) continue;
      const at::Tensor stretch = std::exchange(bucket.stretch, {}).to(bucket.options);
      for (const size_t i : bucket.members) {
        const Member& m = members_[i];
        if (!m.active || !m.share.defined() || std::ranges::binary_search(unused, i)) continue;
        const at::Tensor averaged = placeOfShare(m, stretch);
        if (at::Tensor& grad = m.share.mutable_grad(); grad.defined()) {
          grad.add_(averaged);
        } else if (m.share.strides() == averaged.strides()) {
          grad = averaged;
        } else {
          grad = at::empty_like(m.share).copy_(averaged);  // Fused optimizers need equal strides.
        }
      }
    }
  }

  void gather(const Bucket& bucket) {
    const c10::NoGradGuard no_grad;
    const at::Tensor row = at::empty({bucket.length}, bucket.options);
    const at::Tensor own = row.slice(0, bucket.begin, bucket.end);
    for (const size_t i : bucket.members) {
      checkInPlace(i);
      if (const Member& m = members_[i]; m.share.defined()) placeOfShare(m, own).copy_(m.share);
    }
    dist::Communicator& group = communicator();
    group.run(bucket.owner == kEveryone
                  ? group.updateRequest(Kind::kAllGatherInto, {row, own})
                  : group.updateRequest(Kind::kBroadcast, {row}, dist::Op::kSum, bucket.owner));
    for (const size_t i : bucket.members) {
      const Member& m = members_[i];
      if (m.end - m.begin < parameter(i).numel()) parameter(i).copy_(placeOf(i, row));
    }
  }

  const at::Tensor reciprocal_ = at::native::wrapped_scalar_tensor(1.0 / ranks());
  std::vector<Member> members_;
  std::vector<Bucket> buckets_;
  size_t next_ = 0;  // The first bucket that has not been sent in this pass.
  dist::WorkPtr in_flight_;
};

const Definitions kDdpShardsFunctions{[] {
  define_raw("ddp.shard", [](Reader& in, Writer& out) {
    const auto shards = std::make_shared<Shards>(in);
    shards->begin();
    shards->accumulate();
    out.write(std::shared_ptr<Synchronizer>(shards));
    shards->describe(out);
  });
  define("ddp.gather_parameters", [](const std::vector<std::shared_ptr<Synchronizer>>& all) {
    for (const auto& shards : all) dynamic_cast<Shards&>(*shards).gatherParameters();
  });
}};

}  // namespace
}  // namespace gallop::ddp
