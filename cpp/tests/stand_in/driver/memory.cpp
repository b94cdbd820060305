#include "tests/stand_in/driver/memory.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <optional>

#include "tests/stand_in/driver/ledger.h"
#include "tests/stand_in/driver/timeline.h"

namespace stand_in {

struct Allocation {
  int device;
  Space space;
  size_t bytes;
  std::shared_ptr<char> backing;
  size_t capacity;
  std::optional<Alive> alive;  // empty once freed
};

namespace {

constexpr uint64_t kFirstDeviceAddress = uint64_t{1} << 52;
constexpr uint64_t kAddressesPerDevice = uint64_t{1} << 40;
constexpr size_t kLargestAllocation = size_t{1} << 35;
// Also the least gap between allocations, so that an overrun does not land in a neighbour.
constexpr size_t kAlignment = 256;

struct Memory {
  std::mutex mutex;
  // Freed pinned memory stays here until it is reused, so that the host may still touch it.
  std::map<uint64_t, std::shared_ptr<Allocation>> allocations;
  long held[kDevices] = {};
  uint64_t last_freed[kDevices] = {};

  size_t room(int device) const {
    const long taken = held[device] + counted(device, Counter::kCommunicatorBytes);
    return std::max(0L, option(device, Option::kMemoryLimit) - taken);
  }

  uint64_t first_gap(uint64_t from, size_t capacity) const {
    auto next = allocations.lower_bound(from);
    if (next != allocations.begin()) {
      from = std::max(from, std::prev(next)->first + std::prev(next)->second->capacity);
    }
    for (; next != allocations.end() && next->first < from + capacity; ++next) {
      from = next->first + next->second->capacity;
    }
    return from;
  }

  uint64_t device_address(int device, size_t capacity) const {
    const uint64_t recent = last_freed[device];
    if (recent && first_gap(recent, capacity) == recent) return recent;
    return first_gap(kFirstDeviceAddress + device * kAddressesPerDevice, capacity);
  }

  const Allocation* freed_pinned(size_t capacity) const {
    for (const auto& [address, allocation] : allocations) {
      if (!allocation->alive && allocation->capacity == capacity) return allocation.get();
    }
    return nullptr;
  }

  std::pair<uint64_t, std::shared_ptr<Allocation>> around(uint64_t address) const {
    auto found = allocations.upper_bound(address);
    if (found == allocations.begin()) return {};
    --found;
    if (address - found->first >= found->second->capacity) return {};
    return *found;
  }

  Allocation* starting_at(uint64_t address, Space space) const {
    const auto [begin, found] = around(address);
    return found && begin == address && found->alive && found->space == space ? found.get()
                                                                              : nullptr;
  }
};

bool allows_foreign_memory(int device) {
  if (device != kNoDevice) return option(device, Option::kForeignMemory);
  for (int each = 0; each < kDevices; ++each) {
    if (option(each, Option::kForeignMemory)) return true;
  }
  return false;
}

}  // namespace

uint64_t allocate(int device, Space space, size_t bytes) {
  if (bytes > kLargestAllocation) return 0;
  auto& memory = the<Memory>();
  std::lock_guard lock(memory.mutex);
  const bool pinned = space == Space::kPinned;
  if (!pinned && bytes > memory.room(device)) return 0;

  const size_t capacity = (bytes + 2 * kAlignment - 1) / kAlignment * kAlignment;
  const Allocation* reused = pinned ? memory.freed_pinned(capacity) : nullptr;
  std::shared_ptr<char> backing = reused ? reused->backing : nullptr;
  if (!reused)
    backing.reset(static_cast<char*>(std::aligned_alloc(kAlignment, capacity)), std::free);
  if (!backing) return 0;
  // Kernels that do not run raise no flag for the host, and touch nothing on the device.
  if (!is_timed(device) || pinned)
    std::memset(backing.get(), is_timed(device) ? 0 : kPoison, capacity);

  const uint64_t address =
      pinned ? reinterpret_cast<uint64_t>(backing.get()) : memory.device_address(device, capacity);
  auto& allocation = memory.allocations[address];
  allocation.reset(new Allocation{device, space, bytes, backing, capacity, {}});
  allocation->alive.emplace(device, Counter::kAllocations);
  if (!pinned) memory.held[device] += bytes;
  return address;
}

size_t free_bytes(int device) {
  std::lock_guard lock(the<Memory>().mutex);
  return the<Memory>().room(device);
}

int owner_of(uint64_t address, Space space) {
  std::lock_guard lock(the<Memory>().mutex);
  const Allocation* allocation = the<Memory>().starting_at(address, space);
  return allocation ? allocation->device : kNoDevice;
}

bool release(uint64_t address, Space space) {
  auto& memory = the<Memory>();
  std::lock_guard lock(memory.mutex);
  Allocation* allocation = memory.starting_at(address, space);
  if (!allocation) return false;
  allocation->alive.reset();
  if (space == Space::kPinned) {
    std::memset(allocation->backing.get(), kPoison, allocation->bytes);
  } else {
    // These bytes need no poison: the address leads to them no more.
    memory.held[allocation->device] -= allocation->bytes;
    memory.last_freed[allocation->device] = address;
    memory.allocations.erase(address);
  }
  return true;
}

bool is_pageable(uint64_t address) {
  std::lock_guard lock(the<Memory>().mutex);
  return address < kFirstDeviceAddress && !the<Memory>().around(address).second;
}

Accessor::~Accessor() {
  std::lock_guard lock(the<Memory>().mutex);
  for (const auto& allocation : used_) {
    if (!allocation->alive) violation(text(who_, " used memory that was freed while it ran"));
  }
}

Window Accessor::window(uint64_t address, size_t bytes, const char* verb) {
  constexpr uint64_t kFirstHostAddress = 1 << 16;
  auto& memory = the<Memory>();
  std::lock_guard lock(memory.mutex);
  const auto [begin, found] = memory.around(address);
  if (!found && allows_foreign_memory(device_)) {
    // The window ends at the pinned memory on either side, which is still checked.
    Window gap{kFirstHostAddress, kFirstDeviceAddress};
    const auto next = memory.allocations.upper_bound(address);
    if (next != memory.allocations.end()) gap.end = std::min(gap.end, next->first);
    if (next != memory.allocations.begin()) {
      gap.begin = std::prev(next)->first + std::prev(next)->second->capacity;
    }
    gap.backing = gap.begin;
    if (gap.holds(address, bytes)) return gap;
  }
  if (!found || !found->alive) {
    complain(address, bytes, verb, "the memory was freed or never allocated");
    return {};
  }
  const Window whole{begin, begin + found->bytes, reinterpret_cast<uint64_t>(found->backing.get())};
  if (found->space == Space::kDevice && device_ != kNoDevice && found->device != device_) {
    complain(address, bytes, verb, text("the memory is device ", found->device, "'s"));
    return {};
  }
  if (!whole.holds(address, bytes)) {
    complain(address, bytes, verb,
             text("out of bounds, at offset ", address - begin, " of ", found->bytes, " bytes"));
    return {};
  }
  if (std::find(used_.begin(), used_.end(), found) == used_.end()) used_.push_back(found);
  return whole;
}

char* Accessor::find(uint64_t address, size_t bytes, const char* verb) {
  if (bytes == 0) return nullptr;
  const Window found = window(address, bytes, verb);
  return found.holds(address, bytes) ? found.at(address) : nullptr;
}

void Accessor::complain(uint64_t address, size_t bytes, const char* verb,
                        const std::string& problem) {
  if (complained_) return;
  complained_ = true;
  const std::string where = device_ == kNoDevice ? "" : text(" on device ", device_);
  violation(
      text(who_, where, " ", verb, " ", bytes, " bytes at 0x", std::hex, address, ": ", problem));
}

}  // namespace stand_in
