// How collectives get into streams.
//
// A rank announces a collective as soon as it is the communicator's oldest, without waiting for it
// to start. Ranks that launch in different orders thus find out even though they are deadlocked.
#include <algorithm>
#include <thread>

#include "tests/stand_in/nccl/collective.h"

namespace stand_in {
namespace {

// Before CUDA 12.3, NCCL can order launches only by running them one at a time.
constexpr long kFirstDriverThatOverlaps = 12030;

uint64_t oldest_running(const Communicator& communicator) {
  return communicator.launched - communicator.running.size() + 1;
}

void announce_oldest(Communicator& communicator) {
  if (communicator.running.empty() || communicator.aborted) return;
  Seat& seat = communicator.own_seat();
  seat.announcement = communicator.running.front().announcement;
  seat.announced = oldest_running(communicator);
  communicator.segment.commons().progress.strike();
}

Announcement announcement_of(const Collective& collective) {
  const Communicator& own = *collective.communicator;
  Announcement announcement{collective.signature, {}, 0};
  for (const auto& [handle, other] : the<Registry>().communicators) {
    if (other.get() != &own && other->device == own.device && other->members == own.members &&
        !other->aborted && announcement.sibling_count < std::size(announcement.siblings)) {
      announcement.siblings[announcement.sibling_count++] = {other->id, other->launched};
    }
  }
  return announcement;
}

// On a lazy device, a peer's wait depends on this rank's part of a collective and so forces it.
void serve_demand(CommunicatorPtr communicator) {
  Commons& commons = communicator->segment.commons();
  for (uint32_t seen = commons.demand.strikes(); !communicator->aborted;
       seen = commons.demand.strikes()) {
    {
      const auto lock = lock_registry();
      if (!communicator->running.empty() && commons.demanded >= oldest_running(*communicator)) {
        reached(communicator->running.front().point);
      }
    }
    commons.demand.wait(seen);
  }
}

void run_launch(const std::vector<Collective>& collectives) {
  for (const Collective& collective : collectives) {
    Communicator& communicator = *collective.communicator;
    auto lock = lock_registry();
    const uint64_t number = oldest_running(communicator);
    lock.unlock();
    run_collective(collective, number);
    lock.lock();
    communicator.running.pop_front();
    announce_oldest(communicator);
  }
}

// The launch runs in the first collective's stream, and joins those of the others.
void launch_on_device(int device, const std::vector<Collective>& collectives) {
  const StreamPtr& stream = collectives.front().stream;
  Work work;
  work.takes_collective_slot = true;
  work.run = [collectives] { run_launch(collectives); };
  bool ordered = false;
  for (const Collective& collective : collectives) {
    const auto& running = collective.communicator->running;
    if (!running.empty()) work.after_end_of.push_back(running.back().point);
    if (collective.stream != stream) work.after_end_of.push_back(end_of(collective.stream));
    ordered |= collective.communicator->orders_launches;
  }
  Point& previous = the<Registry>().last_ordered_launch[device];
  if (ordered && option(device, Option::kDriverVersion) >= kFirstDriverThatOverlaps) {
    work.after_start_of = previous;
  } else if (ordered) {
    work.after_end_of.push_back(previous);
  }
  // Running waits for the registry, which is locked until the launch has been announced.
  const Point point = enqueue(stream, std::move(work));
  if (!point.stream) return;
  if (ordered) previous = point;

  for (const Collective& collective : collectives) {
    Communicator& communicator = *collective.communicator;
    if (collective.stream != stream) enqueue(collective.stream, {nullptr, {point}, {}, false});
    communicator.running.push_back({announcement_of(collective), point});
    ++communicator.launched;
    if (communicator.running.size() == 1) announce_oldest(communicator);
    if (option(device, Option::kLazy) && !communicator.serves_demand) {
      communicator.serves_demand = true;
      std::thread(serve_demand, collective.communicator).detach();
    }
    communicator.segment.commons().demand.strike();
  }
}

// The registry must be locked.
void launch_now(const std::vector<Collective>& group) {
  std::map<int, std::vector<Collective>> by_device;
  for (const Collective& collective : group) {
    if (collective.communicator->aborted) throw Failure{ncclInternalError, "it was aborted"};
    by_device[collective.communicator->device].push_back(collective);
  }
  for (const auto& [device, collectives] : by_device) launch_on_device(device, collectives);
}

// Marks the time for which a thread launches on a device.
class Launching {
 public:
  explicit Launching(int device) : threads_(the<Registry>().launching_threads[device]) {
    if (threads_.fetch_add(1, std::memory_order_relaxed) > 0) {
      violation(text("NCCL: two threads launch on device ", device, " at once"));
    }
    // A launch takes time, in which a second thread can be caught.
    thread_local uint64_t launches = 0;
    dawdle(draw(device, ~uint64_t{0}, launches++));
  }
  Launching(const Launching&) = delete;
  ~Launching() { threads_.fetch_sub(1, std::memory_order_relaxed); }

 private:
  std::atomic<int>& threads_;
};

}  // namespace

ncclResult_t launch_group(std::vector<Collective> group) {
  if (group.empty()) return ncclSuccess;
  // Within a group, the order of the communicators is free to differ between ranks.
  std::stable_sort(group.begin(), group.end(), [](const Collective& a, const Collective& b) {
    return a.communicator->id < b.communicator->id;
  });
  const Launching launching(group.front().communicator->device);
  const auto blocker = std::find_if(group.begin(), group.end(),
                                    [](const Collective& each) { return each.blocks_host; });
  const bool blocks = blocker != group.end();
  const bool nonblocking = group.front().communicator->nonblocking;
  if (blocks && !nonblocking) blocker->communicator->wait_for_abort();

  const auto lock = lock_registry();
  if (!nonblocking) {
    launch_now(group);
    return ncclSuccess;
  }
  const auto call = std::make_shared<Unfinished>();
  call->try_to_finish = [group, blocks] {
    if (!blocks) launch_now(group);
    return !blocks;
  };
  for (const Collective& each : group) {
    if (!each.communicator->aborted) each.communicator->unfinished = call;
  }
  return ncclInProgress;
}

}  // namespace stand_in
