#include "tests/harness/loopback.h"

#include <arpa/inet.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <filesystem>
#include <system_error>

namespace perseus {

Loopback::Loopback(int ranks) {
  for (int rank = 0; rank < ranks; ++rank) {
    listeners_.push_back(adopt_or_throw(socket(AF_INET, SOCK_STREAM, 0), "making a listener"));
    const int fd = listeners_.back().get();
    sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
    socklen_t length = sizeof address;
    auto* const generic = reinterpret_cast<sockaddr*>(&address);
    if (bind(fd, generic, length) || listen(fd, SOMAXCONN) || getsockname(fd, generic, &length)) {
      throw std::system_error(errno, std::generic_category(), "listening");
    }
    ports_.push_back(ntohs(address.sin_port));
  }
}

TcpWiring Loopback::wiring(int rank, const std::vector<int>& peers, int streams) const {
  TcpWiring wiring{rank, "secret", {listeners_.at(rank).get()}, {}};
  for (int peer : peers) {
    if (peer != rank)
      wiring.peers[peer].assign(streams, {"127.0.0.1", ports_.at(peer), "127.0.0.1"});
  }
  return wiring;
}

// Connecting to AF_UNSPEC aborts a connection. The calls are raw, since ThreadSanitizer would take
// the use of another thread's descriptor for a race.
int break_connections_to(uint16_t port) {
  int broken = 0;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const long fd = syscall(SYS_dup, std::stoi(entry.path().filename()));
    sockaddr_in peer = {};
    socklen_t length = sizeof peer;
    if (syscall(SYS_getpeername, fd, &peer, &length) == 0 && peer.sin_family == AF_INET &&
        ntohs(peer.sin_port) == port) {
      const sockaddr nowhere{AF_UNSPEC, {}};
      broken += syscall(SYS_connect, fd, &nowhere, sizeof nowhere) == 0;
    }
    syscall(SYS_close, fd);
  }
  return broken;
}

}  // namespace perseus
