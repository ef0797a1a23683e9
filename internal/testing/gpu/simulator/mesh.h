// Connects the ranks of a simulated communicator, through Unix sockets.
#pragma once

#include <atomic>
#include <map>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

namespace simulator {

class Mesh {
 public:
  using Messages = std::map<int, std::string>;  // By rank.

  Mesh(c10d::Store& store, int rank, int size);
  Mesh(const Mesh&) = delete;
  ~Mesh();

  // Sends each of some ranks a message, and returns one from each. A message to this rank comes
  // back. It returns nothing if one of the ranks has gone, or on abort().
  std::optional<Messages> exchange(const Messages& outgoing);
  // Ends every exchange, present and future.
  void abort();
  bool aborted() const { return aborted_; }

 private:
  const int rank_;
  std::vector<int> sockets_;
  std::atomic<bool> aborted_ = false;
};

}  // namespace simulator
