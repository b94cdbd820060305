#include "tcp/handshake.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <system_error>

#include "support/serial.h"

namespace perseus {
namespace {

constexpr const char* kCaller = "caller";
constexpr const char* kListener = "listener";

std::string new_nonce() {
  std::string nonce(Handshake::kNonceBytes, '\0');
  if (syscall(SYS_getrandom, nonce.data(), nonce.size(), 0) < 0) {
    throw std::system_error(errno, std::generic_category(), "drawing a nonce");
  }
  return nonce;
}

}  // namespace

std::string Handshake::challenge() { return transcript_ = new_nonce(); }

std::string Handshake::hello(std::string_view challenge, const Claim& claim) {
  transcript_ = challenge;
  Writer fields;
  for (const int32_t field : {claim.from, claim.to, claim.index}) fields.number(field);
  return sign(kCaller, fields.bytes() + new_nonce());
}

std::optional<Handshake::Claim> Handshake::check_hello(std::string_view hello) {
  if (!check(kCaller, hello)) return {};
  Reader in(hello);
  return Claim{in.number<int32_t>(), in.number<int32_t>(), in.number<int32_t>()};
}

std::string Handshake::welcome(uint64_t frames_received) {
  Writer fields;
  fields.number(frames_received);
  return sign(kListener, fields.bytes());
}

std::optional<uint64_t> Handshake::check_welcome(std::string_view welcome) {
  if (!check(kListener, welcome)) return {};
  return Reader(welcome).number<uint64_t>();
}

std::string Handshake::sign(const char* role, std::string fields) {
  transcript_ += fields;
  return fields + hmac_sha256(secret_, role + transcript_);
}

bool Handshake::check(const char* role, std::string_view message) {
  const std::string fields(message.substr(0, message.size() - kDigestBytes));
  return are_equal_digests(sign(role, fields), message);
}

}  // namespace perseus
