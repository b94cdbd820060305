#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "tcp/hmac.h"

namespace perseus {

// Both ends of a new connection prove that they hold the secret, without sending it. The listener
// sends a nonce. The caller's hello names the stream, with a nonce of its own and a proof over all
// of that. The listener's welcome says where the stream resumes, with a proof over everything.
// perseus/transport/handshake.py does the same for ranks that have yet to find each other.
class Handshake {
 public:
  struct Claim {
    int32_t from;
    int32_t to;
    int32_t index;  // among the streams between the two
  };

  static constexpr size_t kNonceBytes = 16;
  static constexpr size_t kHelloBytes = sizeof(Claim) + kNonceBytes + kDigestBytes;
  static constexpr size_t kWelcomeBytes = sizeof(uint64_t) + kDigestBytes;

  explicit Handshake(std::string_view secret) : secret_(secret) {}

  // The listener's steps.
  std::string challenge();
  std::optional<Claim> check_hello(std::string_view hello);
  std::string welcome(uint64_t frames_received);

  // The caller's.
  std::string hello(std::string_view challenge, const Claim& claim);
  std::optional<uint64_t> check_welcome(std::string_view welcome);

 private:
  std::string sign(const char* role, std::string fields);
  bool check(const char* role, std::string_view message);

  std::string_view secret_;
  std::string transcript_;
};

}  // namespace perseus
