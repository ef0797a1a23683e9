// State that libtorch keeps for each thread: OpenMP teams, the thread count and grad mode.
//
// OpenMP gives every thread that starts a parallel region a team of its own, and goroutines arrive
// on many threads. So only the first few threads, and a few pinned ones, keep their team between
// calls. The rest give it back.
#include <ATen/Parallel.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <atomic>

#include "compat/runtime.h"
#include "core/runtime.h"

namespace gallop::core {
namespace {

constexpr int kKeptTeams = 4;

struct Thread {
  uintptr_t token = 0;
  int generation = 0;  // of the thread count in force here; 0 before the first call
  int depth = 0;       // calls nest through callbacks
  int serial = 0;
  int parallel_count = 0;     // the count to go back to when the last Serial ends
  bool early = false;         // one of the first threads to call
  bool early_pinned = false;  // one of the first of those that are pinned now
};

thread_local Thread thread;
std::atomic<int> generation{1};
std::atomic<int> threads_seen{0};
std::atomic<int> threads_pinned{0};

// Keeps this thread's kernels to one thread while it lives.
struct Serial {
  Serial() {
    if (thread.serial++ == 0) thread.parallel_count = at::get_num_threads();
    compat::set_team_size(1);
  }
  ~Serial() {
    if (--thread.serial == 0) compat::set_team_size(thread.parallel_count);
  }
};

const Definitions kThreadsFunctions{[] {
  define("threads.count", [] { return at::get_num_threads(); });
  define("threads.set_count", [](int count) {
    const int previous = thread.serial > 0 ? thread.parallel_count : at::get_num_threads();
    at::set_num_threads(count);
    thread.parallel_count = count;
    ++generation;  // other threads take up the count at their next call
    if (thread.serial > 0) compat::set_team_size(1);
    return previous;
  });
  define("threads.serial", [] { return std::make_shared<Serial>(); });
  define("mode.grad_enabled", [] { return c10::GradMode::is_enabled(); });
  define("mode.grad", [](bool enabled) { return std::make_shared<c10::AutoGradMode>(enabled); });
  define("mode.inference", [] { return std::make_shared<c10::InferenceMode>(); });
}};

}  // namespace

uintptr_t thread_token() noexcept { return thread.token; }

void set_thread_token(uintptr_t token) noexcept {
  if (token != 0) {
    thread.early_pinned = threads_pinned++ < kKeptTeams;
  } else {
    --threads_pinned;
    if (thread.early_pinned && !thread.early && thread.generation != 0) compat::give_back_team();
    thread.early_pinned = false;
  }
  thread.token = token;
}

CallGuard::CallGuard() {
  Thread& self = thread;
  const int current = generation.load(std::memory_order_relaxed);
  if (self.generation != current && self.serial == 0) {
    if (self.generation == 0) {
      self.early = threads_seen++ < kKeptTeams;
      at::get_num_threads();  // runs libtorch's lazy set-up now, so that it undoes nothing later
    } else {
      at::init_num_threads();
    }
    self.generation = current;
  }
  ++self.depth;
}

CallGuard::~CallGuard() {
  Thread& self = thread;
  if (--self.depth == 0 && !self.early && !self.early_pinned) compat::give_back_team();
}

}  // namespace gallop::core
