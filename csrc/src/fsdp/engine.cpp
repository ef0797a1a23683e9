// Which weights are gathered, and when.
#include "fsdp/engine.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/strides.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>

#include "compat/storage.h"
#include "compat/tensors.h"
#include "core/binding.h"
#include "lazy/deferred.h"

namespace gallop::fsdp {
namespace {

using torch::autograd::AutogradContext;

// What autocast makes of a weight: the same view of a copy that is gathered in the narrow dtype.
// That halves the traffic, and autograd, which saves this, keeps no cast weights until the backward
// pass.
struct Cast : torch::autograd::Function<Cast> {
  static at::Tensor forward(AutogradContext*, const at::Tensor& wide, const c10::Storage& narrow,
                            at::ScalarType dtype) {
    return lazy::view_of(narrow, dtype, wide.sizes(), wide.strides(), wide.storage_offset());
  }

  static Tensors backward(AutogradContext*, const Tensors& grads) {
    return {grads[0].to(at::kFloat), {}, {}};
  }
};

std::shared_ptr<Engine> alive(const std::weak_ptr<Engine>& weak) {
  auto engine = weak.lock();
  TORCH_CHECK(
      engine,
      "this weight was sharded by a run that has ended: save or copy the model before then");
  return engine;
}

using EngineRef = const std::shared_ptr<Engine>&;

const Definitions kEngineFunctions{[] {
  define("fsdp.new", [](dist::GroupRef shard, dist::GroupRef replicate, dist::GroupRef data,
                        at::Device device, at::Device home, bool keep_weights, bool prefetch) {
    return std::make_shared<Engine>(
        Settings{shard, replicate, data, device, home, keep_weights, prefetch});
  });
  define("fsdp.add_unit", [](EngineRef engine, bool stays) { return engine->add_unit(stays); });
  // Writes each parameter's shard or none, and its first element.
  define("fsdp.add_flat",
         [](EngineRef engine, const std::string& name, size_t unit,
            const std::vector<std::string>& names, const Tensors& parameters, core::Writer& out) {
           for (const Flat::Member& m : engine->add_flat(name, unit, names, parameters).members) {
             out.write(std::tuple(m.shard, m.begin));
           }
         });
  define("fsdp.hold",
         [](EngineRef engine, const std::vector<int64_t>& units) { engine->hold(units); });
  define("fsdp.watch_gradients", [](EngineRef engine) { engine->watch_gradients(); });
  define("fsdp.let_go", [](EngineRef engine) { engine->let_go(); });
  define("fsdp.invalidate", [](EngineRef engine, const Tensors& changing) {
    engine->invalidate();
    // So that autograd refuses a graph that was built with the old weights.
    for (const at::Tensor& parameter : changing) compat::bump_version(parameter);
  });
  define("fsdp.join", [](EngineRef engine) { engine->join(); });
  define("fsdp.leave", [](EngineRef engine) { engine->leave(); });
  define("fsdp.backward", [](EngineRef engine, const std::optional<at::Tensor>& loss, bool sync) {
    engine->backward(loss, sync);
  });
}};

}  // namespace

void Gathered::acquire(const c10::Storage&) { alive(engine)->acquire(*this); }

void Gathered::release(bool written) {
  if (const auto owner = engine.lock()) owner->release(*this, written);
}

at::Tensor Gathered::cast(const at::Tensor& t, at::ScalarType to) {
  const bool narrows = t.scalar_type() == at::kFloat && (to == at::kBFloat16 || to == at::kHalf);
  if (!narrows || dtype != at::kFloat || !t.is_non_overlapping_and_dense()) return {};
  const auto storage = alive(engine)->narrow_storage(flat, to);
  return storage ? Cast::apply(t, *storage, to) : at::Tensor();
}

const char* Gathered::absence() const {
  return "this weight is sharded, and only an operator gathers it: Clone it, or use "
         "acc.WithWholeModel";
}

Engine::Engine(Settings settings)
    : settings_(std::move(settings)),
      reciprocal_(compat::wrap_number(1.0 / settings_.shard->size())) {}

size_t Engine::add_unit(bool stays) {
  units_.push_back({stays});
  return units_.size() - 1;
}

const Flat& Engine::add_flat(const std::string& name, size_t unit,
                             const std::vector<std::string>& names, const Tensors& parameters) {
  const c10::NoGradGuard no_grad;
  Flat& flat = flats_.emplace_back(name, unit, names, parameters, settings_.shard->rank(),
                                   settings_.shard->size(), settings_.home);
  const Flat::Copy& copy = copy_of(flats_.size() - 1, flat.chunk.scalar_type());
  for (const Flat::Member& m : flat.members) {
    const auto sizes = m.parameter.sizes();
    m.parameter.mutable_grad().reset();
    m.parameter.set_data(lazy::view_of(copy.storage, copy.state->dtype, sizes,
                                       c10::contiguous_strides(sizes), m.offset));
  }
  return flat;
}

Flat::Copy& Engine::copy_of(size_t index, at::ScalarType dtype) {
  Flat& flat = flats_[index];
  const auto known = std::ranges::find(flat.copies, dtype, [](auto& c) { return c.state->dtype; });
  if (known != flat.copies.end()) return *known;
  Flat::Copy made{std::make_shared<Gathered>(weak_from_this(), index, dtype),
                  compat::hollow_storage(at::empty({0}, at::device(settings_.device)),
                                         flat.length * c10::elementSize(dtype))};
  made.state->attach(made.storage);
  return flat.copies.emplace_back(std::move(made));
}

std::optional<c10::Storage> Engine::narrow_storage(size_t flat, at::ScalarType dtype) {
  const Unit& unit = units_[flats_[flat].unit];
  if (unit.stays || unit.held) return std::nullopt;
  return copy_of(flat, dtype).storage;
}

void Engine::acquire(Gathered& copy) {
  const size_t unit = flats_[copy.flat].unit;
  const bool comes_and_goes = !units_[unit].stays && !units_[unit].held && !is_shared(unit);
  if (comes_and_goes && unit != last_.second) enter(unit);
  if (comes_and_goes && visit_ != nullptr) {
    const std::pair read(copy.flat, copy.dtype);
    if (std::ranges::count(*visit_, read) == 0) visit_->push_back(read);
  }
  fetch(copy.flat, copy.dtype);
  if (std::exchange(prefetch_due_, false)) {
    for (const auto& [flat, dtype] : after_[last_]) fetch(flat, dtype);
  }
  if (copy.arriving) {
    std::exchange(copy.arriving, {})->wait();
    copy.attach(copy_of(copy.flat, copy.dtype).storage, copy.memory.mutable_data_ptr());
  }
  ++copy.users;
}

// The last two units predict the next one, and tell the forward pass from the backward pass.
void Engine::enter(size_t unit) {
  units_[unit].returns = unit == last_.first ? units_[unit].returns + 1 : 0;
  if (settings_.prefetch) {
    visit_ = &after_[last_];
    visit_->clear();
    prefetch_due_ = true;
  }
  last_ = {last_.second, unit};
  if (settings_.keep_weights) return;
  drop_where([&](size_t other) { return other != unit && !is_shared(other); });
}

void Engine::fetch(size_t flat, at::ScalarType dtype) {
  Gathered& copy = *copy_of(flat, dtype).state;
  if (copy.memory.defined()) return;
  announce({Action::kGather, flat, dtype});
  const c10::InferenceMode normal(false);
  const at::Tensor whole =
      at::empty({flats_[flat].length}, at::dtype(dtype).device(settings_.device));
  copy.arriving = gather_into(whole, flats_[flat]);
  copy.memory = whole;
  if (std::ranges::count(resident_, flat) == 0) resident_.push_back(flat);
}

dist::WorkPtr Engine::gather_into(const at::Tensor& whole, Flat& flat) {
  const c10::NoGradGuard no_grad;
  if (compat::has_lazy_key(flat.chunk)) {
    lazy::materialize(flat.chunk);
    for (const Flat::Member& m : flat.members) lazy::materialize(m.shard);
  }
  at::Tensor own = flat.chunk;
  if (own.dtype() != whole.dtype() || own.device() != whole.device()) {
    own = whole.narrow(0, flat.first, own.numel()).copy_(own, /*non_blocking=*/true);
  }
  dist::Communicator& group = *settings_.shard;
  return group.start(
      group.update_request("the weights of " + flat.name, GALLOP_ALL_GATHER_INTO, {whole, own}),
      /*eager=*/true);
}

// Each rank keeps its own chunk of a write. The others' may differ, as random numbers do, so what
// has been gathered is no longer the weights.
void Engine::release(Gathered& copy, bool written) {
  --copy.users;
  if (!written) return;
  Flat& flat = flats_[copy.flat];
  flat.written = units_[flat.unit].held;
  if (flat.written) return;
  flat.keep_own_chunk();
  for (Flat::Copy& each : flat.copies) drop(each);
}

void Engine::drop(Flat::Copy& copy) {
  Gathered& state = *copy.state;
  if (!state.memory.defined() || state.users > 0) return;
  state.attach(copy.storage);
  // On a GPU the memory may be used again as soon as the current stream has waited.
  const at::Tensor memory = std::exchange(state.memory, {});
  if (state.arriving) std::exchange(state.arriving, {})->wait();
}

void Engine::drop_where(const std::function<bool(size_t)>& wanted) {
  std::erase_if(resident_, [&](size_t index) {
    Flat& flat = flats_[index];
    if (units_[flat.unit].stays || units_[flat.unit].held || !wanted(flat.unit)) return false;
    for (Flat::Copy& copy : flat.copies) drop(copy);
    return std::ranges::none_of(flat.copies, [](auto& c) { return c.state->memory.defined(); });
  });
}

void Engine::forget_position() {
  if (settings_.prefetch) after_[last_].clear();
  last_ = {kNowhere, kNowhere};
  visit_ = nullptr;
  prefetch_due_ = false;
}

void Engine::invalidate() {
  TORCH_CHECK(!holding_ && !in_pass_,
              "the shards cannot change inside acc.WithWholeModel, or during a backward pass");
  for (const size_t index : std::exchange(resident_, {})) {
    for (Flat::Copy& copy : flats_[index].copies) drop(copy);
  }
  forget_position();
}

void Engine::hold(const std::vector<int64_t>& units) {
  TORCH_CHECK(!joined_, "acc.WithWholeModel needs every rank, so it cannot be inside acc.Join");
  invalidate();
  holding_ = true;
  for (const int64_t unit : units) units_[unit].held = true;
  for (Flat& flat : flats_) {
    if (!units_[flat.unit].held) continue;
    acquire(*flat.copies[0].state);
    release(*flat.copies[0].state, false);
  }
}

void Engine::let_go() {
  holding_ = false;
  for (Unit& unit : units_) unit.held = false;
  std::vector<int32_t> mine;
  for (Flat& flat : flats_) mine.push_back(std::exchange(flat.written, false));
  const at::Tensor written = at::tensor(mine, at::kInt);
  dist::Communicator& group = *settings_.data;
  group.run(group.request("the end of acc.WithWholeModel", GALLOP_BROADCAST, {written}));
  for (size_t f = 0; f < flats_.size(); ++f) {
    if (written.const_data_ptr<int32_t>()[f] == 0) continue;
    group.run(group.request("new weights of " + flats_[f].name, GALLOP_BROADCAST,
                            {flats_[f].copies[0].state->memory}));
    flats_[f].keep_own_chunk();
  }
  invalidate();
}

}  // namespace gallop::fsdp
