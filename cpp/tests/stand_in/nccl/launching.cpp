#include "tests/stand_in/nccl/launching.h"

#include "tests/stand_in/driver/calls.h"

namespace stand_in {
namespace {

// Unlike a thread's id, it is never used again.
uint64_t own_thread_number() {
  thread_local const uint64_t number = fresh_handle();
  return number;
}

// Communicators that were leaked before a reset do not count.
void require_only_launcher(int device) {
  for (const auto& [handle, other] : the<Registry>().communicators) {
    if (other->device == device && !other->aborted && other->born == resets() &&
        other->last_launcher && other->last_launcher != own_thread_number()) {
      throw misuse(ncclInvalidUsage, text("two threads launch on device ", device,
                                          ", which NCCL_LAUNCH_ORDER_IMPLICIT=1 forbids"));
    }
  }
}

}  // namespace

Launching::Launching(const std::vector<Collective>& group) {
  for (const Collective& each : group) communicators_.insert(each.communicator);
  {
    const auto lock = lock_registry();
    for (const CommunicatorPtr& each : communicators_) {
      if (each->orders_launches) require_only_launcher(each->device);
    }
    for (const CommunicatorPtr& each : communicators_) {
      each->last_launcher = own_thread_number();
      if (each->launching_threads.fetch_add(1, std::memory_order_relaxed) > 0) {
        violation("NCCL: two threads launch on one communicator at once");
      }
    }
  }
  // A launch takes time, in which a second thread can be caught.
  thread_local uint64_t launches = 0;
  const int device = group.front().communicator->device;
  if (!is_timed(device)) dawdle(draw(device, ~uint64_t{0}, launches++));
}

Launching::~Launching() {
  for (const CommunicatorPtr& each : communicators_) {
    each->launching_threads.fetch_sub(1, std::memory_order_relaxed);
  }
}

}  // namespace stand_in
