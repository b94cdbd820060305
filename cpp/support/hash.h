#pragma once

#include <cstdint>
#include <cstring>
#include <string_view>
#include <type_traits>

namespace perseus {

// A 64-bit hash that, unlike std::hash, is the same in every build and process.
class Hash {
 public:
  // The seed is mixed too, or seed 2 with the number 1 would be seed 3 with the number 0.
  explicit Hash(uint64_t seed) { mix(seed); }

  template <typename T, typename = std::enable_if_t<std::is_arithmetic_v<T> || std::is_enum_v<T>>>
  Hash& add(T value) {
    uint64_t word = 0;
    std::memcpy(&word, &value, sizeof value);
    return mix(word);
  }

  Hash& add(std::string_view text) {
    mix(text.size());
    for (size_t at = 0; at < text.size(); at += sizeof(uint64_t)) {
      uint64_t word = 0;
      text.copy(reinterpret_cast<char*>(&word), sizeof word, at);
      mix(word);
    }
    return *this;
  }

  uint64_t value() const { return state_; }

 private:
  // The constants are those of the SplitMix64 generator.
  Hash& mix(uint64_t word) {
    uint64_t x = (state_ ^ word) + 0x9e3779b97f4a7c15;
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
    x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
    state_ = x ^ (x >> 31);
    return *this;
  }

  uint64_t state_ = 0;
};

}  // namespace perseus
