#include "tcp/sockets.h"

#include <linux/sockios.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <memory>
#include <system_error>

namespace perseus {
namespace {

constexpr int kBindAddressNoPort = 24;  // which old C libraries do not name

auto parse_address(const std::string& address, uint16_t port) {
  addrinfo hints = {}, *found = nullptr;
  hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_STREAM;
  if (getaddrinfo(address.c_str(), std::to_string(port).c_str(), &hints, &found) != 0) {
    throw std::system_error(EINVAL, std::generic_category());
  }
  return std::unique_ptr<addrinfo, void (*)(addrinfo*)>(found, freeaddrinfo);
}

void switch_on(int fd, int level, int option) {
  const int on = 1;
  setsockopt(fd, level, option, &on, sizeof on);
}

}  // namespace

Descriptor start_connecting(const Endpoint& endpoint) {
  const auto to = parse_address(endpoint.address, endpoint.port);
  const auto from = parse_address(endpoint.source, 0);
  Descriptor made = adopt_or_throw(
      socket(to->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "making a socket");
  const int fd = made.get();
  send_without_delay(fd);
  // Interfaces that share a subnet are told apart by the source.
  switch_on(fd, IPPROTO_IP, kBindAddressNoPort);
  if ((from->ai_family == to->ai_family && bind(fd, from->ai_addr, from->ai_addrlen) != 0) ||
      (connect(fd, to->ai_addr, to->ai_addrlen) != 0 && errno != EINPROGRESS)) {
    throw std::system_error(errno, std::generic_category());
  }
  return made;
}

bool is_connected(int fd) {
  sockaddr_storage peer;
  socklen_t length = sizeof peer;
  return getpeername(fd, reinterpret_cast<sockaddr*>(&peer), &length) == 0;
}

void reset_on_close(int fd) {
  const linger at_once{1, 0};
  setsockopt(fd, SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
}

void send_without_delay(int fd) { switch_on(fd, IPPROTO_TCP, TCP_NODELAY); }

size_t bytes_queued(int fd) {
  int count = 0;
  ioctl(fd, SIOCOUTQ, &count);
  return count;
}

bool send_whole(int fd, std::string_view bytes) {
  const ssize_t sent = send(fd, bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  return sent == static_cast<ssize_t>(bytes.size());
}

int receive_up_to(int fd, std::string& bytes, size_t size) {
  const size_t had = bytes.size();
  bytes.resize(size);
  const ssize_t count = recv(fd, &bytes[had], size - had, MSG_DONTWAIT);
  const int error = error_of_read(count);
  bytes.resize(had + std::max<ssize_t>(count, 0));
  return error;
}

int error_of_read(ssize_t result) {
  if (result >= 0) return result == 0 ? ECONNRESET : 0;
  return errno == EAGAIN || errno == EINTR ? 0 : errno;
}

}  // namespace perseus
