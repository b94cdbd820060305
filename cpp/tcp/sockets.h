#pragma once

#include <cstdint>
#include <string>

#include "support/descriptor.h"

// TCP sockets on which no call blocks.
namespace perseus {

// Where a peer listens, and the address of this host's from which to call it. Both are numeric.
struct Endpoint {
  std::string address;
  uint16_t port;
  std::string source;
};

// The connection may still be under way. Throws std::system_error.
Descriptor start_connecting(const Endpoint& endpoint);
bool is_connected(int fd);

// Closing the socket then discards what it has not sent, and leaves nothing in TIME_WAIT.
void reset_on_close(int fd);
void send_without_delay(int fd);

// What has been written, and not been acknowledged by the peer's kernel.
size_t bytes_queued(int fd);

// For a few bytes. Returns whether the socket has taken them all.
bool send_whole(int fd, std::string_view bytes);
// Appends until `bytes` has `size`. Returns an errno if the connection is over, and otherwise 0.
int receive_up_to(int fd, std::string& bytes, size_t size);
// The same answer, from what a read has returned.
int error_of_read(ssize_t result);

}  // namespace perseus
