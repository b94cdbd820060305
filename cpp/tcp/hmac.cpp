#include "tcp/hmac.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

namespace perseus {
namespace {

constexpr size_t kBlockBytes = 64;

using HashState = std::array<uint32_t, 8>;

// The first 32 bits after the point of the square roots and the cube roots of the first primes.
struct Roots {
  Roots() {
    const auto fraction = [](double x) { return static_cast<uint32_t>(std::fmod(x, 1) * 0x1p32); };
    size_t found = 0;
    for (int number = 2; found < cube.size(); ++number) {
      int divisor = 2;
      while (number % divisor != 0) ++divisor;
      if (divisor < number) continue;
      if (found < square.size()) square[found] = fraction(std::sqrt(number));
      cube[found++] = fraction(std::cbrt(number));
    }
  }

  HashState square;
  std::array<uint32_t, 64> cube;
};

const Roots kRoots;

uint32_t rotated(uint32_t x, int bits) { return x >> bits | x << (32 - bits); }

void absorb(HashState& state, const char* block) {
  uint32_t words[64] = {};
  for (size_t i = 0; i < kBlockBytes; ++i) {
    words[i / 4] = words[i / 4] << 8 | static_cast<uint8_t>(block[i]);
  }
  for (size_t i = 16; i < 64; ++i) {
    const uint32_t early = words[i - 15], late = words[i - 2];
    words[i] = words[i - 16] + (rotated(early, 7) ^ rotated(early, 18) ^ early >> 3) +
               words[i - 7] + (rotated(late, 17) ^ rotated(late, 19) ^ late >> 10);
  }
  HashState working = state;
  for (size_t i = 0; i < 64; ++i) {
    const auto [a, b, c, d, e, f, g, h] = working;
    const uint32_t first = h + (rotated(e, 6) ^ rotated(e, 11) ^ rotated(e, 25)) +
                           ((e & f) ^ (~e & g)) + kRoots.cube[i] + words[i];
    const uint32_t second =
        (rotated(a, 2) ^ rotated(a, 13) ^ rotated(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    working = {first + second, a, b, c, d + first, e, f, g};
  }
  for (size_t i = 0; i < state.size(); ++i) state[i] += working[i];
}

void append_big_endian(std::string& bytes, uint64_t value, int bits) {
  while (bits > 0) bytes += static_cast<char>(value >> (bits -= 8));
}

}  // namespace

std::string sha256(std::string_view message) {
  std::string padded = std::string(message) + '\x80';
  while ((padded.size() + sizeof(uint64_t)) % kBlockBytes != 0) padded += '\0';
  append_big_endian(padded, 8 * message.size(), 64);
  HashState state = kRoots.square;
  for (size_t at = 0; at < padded.size(); at += kBlockBytes) absorb(state, &padded[at]);
  std::string digest;
  for (const uint32_t word : state) append_big_endian(digest, word, 32);
  return digest;
}

std::string hmac_sha256(std::string_view key, std::string_view message) {
  std::string block = key.size() > kBlockBytes ? sha256(key) : std::string(key);
  block.resize(kBlockBytes);
  const auto masked = [&](char mask) {
    std::string bytes = block;
    for (char& byte : bytes) byte ^= mask;
    return bytes;
  };
  return sha256(masked(0x5c) + sha256(masked(0x36).append(message)));
}

bool are_equal_digests(std::string_view a, std::string_view b) {
  volatile char difference = a.size() != b.size();
  for (size_t i = 0; i < std::min(a.size(), b.size()); ++i) difference = difference | (a[i] ^ b[i]);
  return difference == 0;
}

}  // namespace perseus
