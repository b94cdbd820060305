#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "control/mail.h"
#include "negotiation/ticket.h"
#include "support/failure.h"
#include "transport/watch.h"

namespace perseus {

// The control channel's format: a 32-bit type and a 32-bit length, little-endian, then the body.
struct Frame {
  enum Type : uint32_t {
    kHeartbeat = 1,  // empty
    kReady,          // tickets that all ranks of the sending host have posted
    kDecided,        // a batch of tickets that all hosts are ready for
    kFailure,        // its kind, rank and host, and then its text
    kInquiry,        // on its way through the tree
    kLetter,         // the same
  };

  static constexpr size_t kMostTickets = 4096;
  static constexpr size_t kLargestBody = kMostTickets * sizeof(Ticket);
  static constexpr size_t kLargestLetter = 32 << 10;

  Type type;
  std::vector<Ticket> tickets = {};
  Failure failure = {};
  Inquiry inquiry = {};
  Letter letter = {};
};

struct BadFrame : std::runtime_error {
  using std::runtime_error::runtime_error;
};

std::string encode(const Frame& frame);

// Cuts a byte stream into frames.
class FrameParser {
 public:
  void feed(std::string_view bytes);

  // Nothing until a whole frame is there. Throws BadFrame as soon as a header is invalid.
  std::optional<Frame> next();

 private:
  std::string buffer_;
  size_t consumed_ = 0;
};

}  // namespace perseus
