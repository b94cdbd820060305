#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace perseus {

// While it lives, this thread flushes no subnormal number to zero. A program may have asked for
// that on its own threads, and ranks differ in which thread does a sum.
class KeepSubnormals {
 public:
  KeepSubnormals() : before_(read()) {
    if (before_ & kFlushing) write(before_ & ~kFlushing);
  }
  KeepSubnormals(const KeepSubnormals&) = delete;
  ~KeepSubnormals() {
    if (before_ & kFlushing) write(before_);
  }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlushing = 0x8040;  // FTZ and DAZ
  static uint64_t read() { return _mm_getcsr(); }
  static void write(uint64_t control) { _mm_setcsr(static_cast<unsigned>(control)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlushing = 1 << 24;  // FZ
  static uint64_t read() {
    uint64_t control;
    asm volatile("mrs %0, fpcr" : "=r"(control));
    return control;
  }
  static void write(uint64_t control) { asm volatile("msr fpcr, %0" : : "r"(control) : "memory"); }
#else
  static constexpr uint64_t kFlushing = 0;  // torch cannot ask for it
  static uint64_t read() { return 0; }
  static void write(uint64_t) {}
#endif

  const uint64_t before_;
};

}  // namespace perseus
