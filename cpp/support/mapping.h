#pragma once

#include <cstddef>

namespace perseus {

// Large areas begin at multiples of this. It is the same on all hosts, whose pages may differ.
constexpr size_t kAlignment = 4096;

// This kernel's: 4, 16 or 64 KiB.
size_t page_bytes();

constexpr size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

// Zero-filled memory whose pages cost nothing until they are touched.
class Mapping {
 public:
  // Private to this process.
  explicit Mapping(size_t bytes);
  // Shared with everyone who maps this part of the memfd, which is grown to hold it. The part
  // must be whole pages.
  Mapping(int memfd, size_t offset, size_t bytes);
  ~Mapping();
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  std::byte* data() const { return data_; }

  // Gives shared pages back to the system, for everyone.
  void discard();

 private:
  std::byte* data_;
  size_t bytes_;
};

// Has the system provide these pages of a Mapping now, if it can.
void populate(void* data, size_t bytes);

}  // namespace perseus
