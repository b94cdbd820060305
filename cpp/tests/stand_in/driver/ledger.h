// What a test sets and reads: options, counters and violations. stand_in.h explains each.
#pragma once

#include <cstdint>
#include <sstream>
#include <string>

namespace stand_in {

constexpr int kDevices = 8;
constexpr int kNoDevice = -1;

enum class Option {
  kSeed,
  kLazy,
  kCollectiveSlots,
  kDriverVersion,
  kNcclVersion,
  kUuid,
  kPciBus,
  kMemoryLimit,
  kForeignMemory,
  kCapturing,
  kNonblocking,
  kFailCollective,
  kHangCollective,
  kBlockEnqueue,
  kFailInit,
  kHangAbort,
  kStickyError,
  kReportDeadPeers,
  kHoldMs,
  kHost,
  kTimed,
  kKernelNs,
  kMemoryMbPerS,
  kPcieMbPerS,
  kLinkLatencyNs,
  kLinkMbPerS,
  kPretendedSize,
};

enum class Counter {
  kKernelLaunches,
  kCollectives,
  kCollectiveBytes,
  kDeviceSynchronizations,
  kDriverCalls,
  kNetIb,
  kNetSocket,
  kSocketCollectives,
  kAvgCollectives,
  kInPlaceCollectives,
  kReduceScatters,
  kHostWaits,
  kAllocations,
  kStreams,
  kEvents,
  kCommunicators,
  kContexts,
  kColdCommunicators,
  kCommunicatorBytes,
  kShmBytes,
};

// kNoDevice stands for device 0 in these four.
long option(int device, Option which);
// For an option that means "the Nth from now": whether this is the one.
bool count_down(int device, Option which);
void count(int device, Counter which, long amount = 1);
long counted(int device, Counter which);

// How many times the ledger has been reset.
long resets();

// Counts something for as long as it lives, or until the next reset, so that what one test leaks
// does not fail the next.
class Alive {
 public:
  Alive(int device, Counter which, long amount = 1);
  Alive(const Alive&) = delete;
  ~Alive();

 private:
  const int device_;
  const Counter which_;
  const long amount_;
  long born_;
};

template <typename... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

void violation(const std::string& what);

// A random number that depends only on the device's seed and on the arguments.
uint64_t draw(int device, uint64_t first, uint64_t second);
// Sleeps for one draw in eight, and then for up to 300 microseconds.
void dawdle(uint64_t drawn);

// The one instance of T. It is never destroyed, as streams may still run while the process exits.
template <typename T>
T& the() {
  static T* const instance = new T;
  return *instance;
}

}  // namespace stand_in
