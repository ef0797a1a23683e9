#include "mesh.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstring>
#include <future>

namespace simulator {
namespace {

bool sendAll(int socket, const void* data, size_t size) {
  for (const char* next = static_cast<const char*>(data); size > 0;) {
    const ssize_t sent = send(socket, next, size, MSG_NOSIGNAL);
    if (sent < 0 && errno == EINTR) continue;
    if (sent < 0) return false;
    next += sent;
    size -= sent;
  }
  return true;
}

bool receiveAll(int socket, void* data, size_t size) {
  for (char* next = static_cast<char*>(data); size > 0;) {
    const ssize_t received = recv(socket, next, size, 0);
    if (received < 0 && errno == EINTR) continue;
    if (received <= 0) return false;
    next += received;
    size -= received;
  }
  return true;
}

int newSocket() { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); }

}  // namespace

Mesh::Mesh(c10d::Store& store, int rank, int size) : rank_(rank), sockets_(size, -1) {
  // Binding to no name makes the kernel choose one, which is in no file system.
  const int listener = newSocket();
  sockaddr_un address{AF_UNIX, {}};
  socklen_t length = sizeof address;
  auto* const generic = reinterpret_cast<sockaddr*>(&address);
  TORCH_CHECK(bind(listener, generic, sizeof(sa_family_t)) == 0 && listen(listener, size) == 0 &&
                  getsockname(listener, generic, &length) == 0,
              "listening: ", std::strerror(errno));
  store.set(c10::str("address/", rank), std::string(reinterpret_cast<char*>(&address), length));

  for (int peer = 0; peer < rank; ++peer) {
    const std::string theirs = store.get_to_str(c10::str("address/", peer));
    std::memcpy(&address, theirs.data(), theirs.size());
    sockets_[peer] = newSocket();
    TORCH_CHECK(connect(sockets_[peer], generic, theirs.size()) == 0 &&
                    sendAll(sockets_[peer], &rank, sizeof rank),
                "connecting to rank ", peer, ": ", std::strerror(errno));
  }
  for (int missing = size - rank - 1; missing > 0; --missing) {
    const int accepted = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
    int peer = 0;
    TORCH_CHECK(receiveAll(accepted, &peer, sizeof peer), "accepting: ", std::strerror(errno));
    sockets_.at(peer) = accepted;
  }
  close(listener);
}

Mesh::~Mesh() {
  for (const int socket : sockets_) close(socket);
}

std::optional<Mesh::Messages> Mesh::exchange(const Messages& outgoing) {
  std::vector<std::future<bool>> sends;
  for (const auto& [peer, message] : outgoing) {
    if (peer == rank_) continue;
    sends.push_back(std::async(std::launch::async, [socket = sockets_[peer], text = &message] {
      const size_t size = text->size();
      return sendAll(socket, &size, sizeof size) && sendAll(socket, text->data(), size);
    }));
  }
  Messages incoming;
  bool whole = true;
  for (const auto& [peer, message] : outgoing) {
    std::string& text = incoming[peer];
    size_t size = 0;
    if (peer == rank_) {
      text = message;
    } else if (receiveAll(sockets_[peer], &size, sizeof size)) {
      text.resize(size);
      whole &= receiveAll(sockets_[peer], text.data(), size);
    } else {
      whole = false;
    }
  }
  for (auto& sent : sends) whole &= sent.get();
  return whole && !aborted_ ? std::optional(std::move(incoming)) : std::nullopt;
}

void Mesh::abort() {
  aborted_ = true;
  for (const int socket : sockets_) shutdown(socket, SHUT_RDWR);
}

}  // namespace simulator
