// Device and pinned memory. A device address lies where no host mapping can, and is translated
// to the bytes behind it at each access.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace stand_in {

// Fills fresh and freed memory. It is NaN in every floating-point type.
constexpr int kPoison = 0xFF;

enum class Space { kDevice, kPinned };

// Returns 0 if the memory is not to be had.
uint64_t allocate(int device, Space space, size_t bytes);
size_t free_bytes(int device);
// The device on which an allocation that starts at `address` was made, or kNoDevice.
int owner_of(uint64_t address, Space space);
// Waits for nothing. Returns false if no allocation starts at `address`.
bool release(uint64_t address, Space space);
// Whether `address` is neither a device address nor in memory that is or was pinned.
bool is_pageable(uint64_t address);

// Addresses that may be accessed, and the bytes behind them.
struct Window {
  uint64_t begin = 0, end = 0;
  uint64_t backing = 0;

  bool holds(uint64_t address, size_t bytes) const {
    return begin <= address && address < end && bytes <= end - address;
  }
  char* at(uint64_t address) const { return reinterpret_cast<char*>(backing + (address - begin)); }
};

struct Allocation;

// The accesses of one piece of work, of which the first illegal one is a violation. What it has
// found stays safe to touch while it lives, even if it is freed meanwhile.
class __attribute__((visibility("default"))) Accessor {
 public:
  // With kNoDevice, the memory of every device is within reach.
  Accessor(int device, std::string who) : device_(device), who_(std::move(who)) {}
  Accessor(const Accessor&) = delete;
  ~Accessor();

  // The window around the bytes; an empty one if the access is illegal.
  Window window(uint64_t address, size_t bytes, const char* verb);
  // The bytes themselves; null if there are none or the access is illegal.
  char* find(uint64_t address, size_t bytes, const char* verb);
  void complain(uint64_t address, size_t bytes, const char* verb, const std::string& problem);

 private:
  const int device_;
  const std::string who_;
  std::vector<std::shared_ptr<Allocation>> used_;
  bool complained_ = false;
};

}  // namespace stand_in
