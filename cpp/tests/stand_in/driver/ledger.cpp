#include "tests/stand_in/driver/ledger.h"

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <thread>
#include <utility>

#include "tests/stand_in/driver/streams.h"
#include "tests/stand_in/nccl/official.h"
#include "tests/stand_in/stand_in.h"

namespace stand_in {
namespace {

// In the order of the enumerations.
constexpr const char* kOptionNames[] = {"seed",
                                        "lazy",
                                        "collective_slots",
                                        "driver_version",
                                        "nccl_version",
                                        "uuid",
                                        "pci_bus",
                                        "memory_limit",
                                        "foreign_memory",
                                        "capturing",
                                        "nonblocking",
                                        "fail_collective",
                                        "hang_collective",
                                        "block_enqueue",
                                        "fail_init",
                                        "hang_abort",
                                        "sticky_error",
                                        "report_dead_peers",
                                        "hold_ms",
                                        "host",
                                        "timed",
                                        "kernel_ns",
                                        "memory_mb_per_s",
                                        "pcie_mb_per_s",
                                        "link_latency_ns",
                                        "link_mb_per_s",
                                        "pretended_size"};
constexpr const char* kCounterNames[] = {"kernel_launches",
                                         "collectives",
                                         "collective_bytes",
                                         "device_synchronizations",
                                         "driver_calls",
                                         "net_ib",
                                         "net_socket",
                                         "socket_collectives",
                                         "avg_collectives",
                                         "in_place_collectives",
                                         "reduce_scatters",
                                         "host_waits",
                                         "allocations",
                                         "streams",
                                         "events",
                                         "communicators",
                                         "contexts",
                                         "cold_communicators",
                                         "communicator_bytes",
                                         "shm_bytes"};

constexpr size_t kMostViolationBytes = 16 << 10;

// Options and counters are relaxed atomics, which order nothing for ThreadSanitizer.
constexpr auto kRelaxed = std::memory_order_relaxed;

struct Ledger {
  Ledger() { clear(); }

  std::atomic<long>& at(int device, Option which) {
    return options[device == kNoDevice ? 0 : device][static_cast<int>(which)];
  }
  std::atomic<long>& at(int device, Counter which) {
    return counters[device == kNoDevice ? 0 : device][static_cast<int>(which)];
  }

  static long default_of(int device, Option which) {
    switch (which) {
      case Option::kCollectiveSlots:
        return 2;
      case Option::kDriverVersion:
        return 13000;
      case Option::kNcclVersion:
        return NCCL_VERSION_CODE;
      case Option::kUuid:
      case Option::kPciBus:
        return device;
      case Option::kMemoryLimit:
        return 80L << 30;
      case Option::kReportDeadPeers:
        return 1;
      default:
        return 0;
    }
  }

  void clear() {
    for (int device = 0; device < kDevices; ++device) {
      for (auto& counter : counters[device]) counter = 0;
      for (size_t i = 0; i < std::size(kOptionNames); ++i) {
        options[device][i] = default_of(device, static_cast<Option>(i));
      }
    }
    violations.clear();
  }

  std::atomic<long> options[kDevices][std::size(kOptionNames)];
  std::atomic<long> counters[kDevices][std::size(kCounterNames)];
  std::atomic<long> resets{0};
  std::mutex mutex;  // guards the violations, and makes a reset one step for Alive
  std::string violations;
};

template <size_t N>
size_t index_of(const char* name, const char* const (&names)[N], int device) {
  for (size_t i = 0; i < N && device >= kNoDevice && device < kDevices; ++i) {
    if (std::strcmp(name, names[i]) == 0) return i;
  }
  std::fprintf(stderr, "stand-in: there is no '%s' on device %d; see stand_in.h\n", name, device);
  std::abort();
}

uint64_t scramble(uint64_t bits) {
  for (int round = 0; round < 2; ++round) bits = (bits ^ bits >> 31) * 0x9e3779b97f4a7c15 + 1;
  return bits ^ bits >> 32;
}

}  // namespace

long option(int device, Option which) { return the<Ledger>().at(device, which).load(kRelaxed); }

bool count_down(int device, Option which) {
  auto& left = the<Ledger>().at(device, which);
  long seen = left.load(kRelaxed);
  while (seen > 0 && !left.compare_exchange_weak(seen, seen - 1, kRelaxed)) continue;
  return seen == 1;
}

void count(int device, Counter which, long amount) {
  the<Ledger>().at(device, which).fetch_add(amount, kRelaxed);
}

long counted(int device, Counter which) { return the<Ledger>().at(device, which).load(kRelaxed); }

long resets() { return the<Ledger>().resets.load(kRelaxed); }

Alive::Alive(int device, Counter which, long amount)
    : device_(device), which_(which), amount_(amount) {
  std::lock_guard lock(the<Ledger>().mutex);
  born_ = resets();
  count(device_, which_, amount_);
}

Alive::~Alive() {
  std::lock_guard lock(the<Ledger>().mutex);
  if (born_ == resets()) count(device_, which_, -amount_);
}

void violation(const std::string& what) {
  auto& ledger = the<Ledger>();
  std::lock_guard lock(ledger.mutex);
  if (ledger.violations.size() < kMostViolationBytes) ledger.violations += what + "\n";
}

uint64_t draw(int device, uint64_t first, uint64_t second) {
  return scramble(scramble(scramble(scramble(option(device, Option::kSeed)) + device) + first) +
                  second);
}

void dawdle(uint64_t drawn) {
  if (drawn % 8 == 0) std::this_thread::sleep_for(std::chrono::microseconds(drawn / 8 % 300));
}

extern "C" void stand_in_reset() {
  auto& ledger = the<Ledger>();
  {
    std::lock_guard lock(ledger.mutex);
    ledger.clear();
    ++ledger.resets;
  }
  apply_options_to_streams();
}

extern "C" void stand_in_set(int device, const char* name, long value) {
  const size_t index = index_of(name, kOptionNames, device);
  for (int each = 0; each < kDevices; ++each) {
    if (device == kNoDevice || device == each) the<Ledger>().options[each][index] = value;
  }
  apply_options_to_streams();
}

extern "C" long stand_in_count(int device, const char* name) {
  const size_t index = index_of(name, kCounterNames, device);
  long total = 0;
  for (int each = 0; each < kDevices; ++each) {
    if (device == kNoDevice || device == each) total += the<Ledger>().counters[each][index];
  }
  return total;
}

extern "C" const char* stand_in_take_violations() {
  thread_local std::string taken;
  std::lock_guard lock(the<Ledger>().mutex);
  taken = std::exchange(the<Ledger>().violations, {});
  return taken.c_str();
}

}  // namespace stand_in
