// How collectives get into streams.
//
// A rank announces a collective as soon as it is the communicator's oldest, without waiting for it
// to start. Ranks that launch in different orders thus find out even though they are deadlocked.
#include <algorithm>
#include <thread>

#include "tests/stand_in/nccl/collective.h"
#include "tests/stand_in/nccl/launching.h"

namespace stand_in {
namespace {

// Before CUDA 12.3, NCCL can order launches only by running them one at a time.
constexpr long kFirstDriverThatOverlaps = 12030;

void announce_oldest(Communicator& communicator) {
  if (communicator.running.empty() || communicator.aborted) return;
  const Communicator::Launched& oldest = communicator.running.front();
  if (oldest.transfers.empty()) {
    Seat& seat = communicator.own_seat();
    seat.announcement = oldest.announcement;
    seat.announced = oldest.number;
  }
  for (const Transfer& transfer : oldest.transfers) announce_if_next(communicator, transfer);
  communicator.segment.commons().progress.strike();
}

// Counts the transfers between this rank and the GPU with that UUID.
uint64_t transfers_with(const Communicator& communicator, long uuid) {
  if (communicator.members.empty()) return 0;
  for (int peer = 0; peer < communicator.size; ++peer) {
    if (communicator.segment.seat(peer).uuid != uuid) continue;
    return communicator.sends_to[peer] + communicator.receives_from[peer];
  }
  return 0;
}

Announcement announcement_of(const Communicator& own, const Signature& signature,
                             std::optional<int> peer = {}) {
  Announcement announcement{signature, {}, 0};
  for (const auto& [handle, other] : the<Registry>().communicators) {
    if (other.get() != &own && other->device == own.device && !other->aborted &&
        announcement.sibling_count < std::size(announcement.siblings)) {
      const uint64_t transfers = peer ? transfers_with(*other, own.segment.seat(*peer).uuid) : 0;
      announcement.siblings[announcement.sibling_count++] = {other->id,
                                                             other->launched + transfers};
    }
  }
  return announcement;
}

void add_to_running(const Collective& collective, const Point& point) {
  Communicator& own = *collective.communicator;
  std::vector<Transfer> transfers = collective.transfers;
  for (Transfer& transfer : transfers) {
    transfer.number = ++(transfer.sends() ? own.sends_to : own.receives_from)[transfer.peer];
    transfer.announcement = announcement_of(own, transfer.signature, transfer.peer);
  }
  if (transfers.empty()) ++own.launched;
  own.running.push_back(
      {own.launched, announcement_of(own, collective.signature), std::move(transfers), point});
}

bool is_demanded(const Communicator& communicator, const Communicator::Launched& launched) {
  if (!launched.transfers.empty()) return any_is_demanded(communicator, launched.transfers);
  return communicator.segment.commons().demanded >= launched.number;
}

// On a lazy device, a peer's wait depends on this rank's part of a collective and so forces it.
void serve_demand(CommunicatorPtr communicator) {
  Commons& commons = communicator->segment.commons();
  for (uint32_t seen = commons.demand.strikes(); !communicator->aborted;
       seen = commons.demand.strikes()) {
    {
      const auto lock = lock_registry();
      for (const auto& launched : communicator->running) {
        if (is_demanded(*communicator, launched)) demand(launched.point);
      }
    }
    commons.demand.wait(seen);
  }
}

void run_launch(const std::vector<Collective>& collectives, Time* start) {
  for (const Collective& collective : collectives) {
    Communicator& communicator = *collective.communicator;
    auto lock = lock_registry();
    const Communicator::Launched& oldest = communicator.running.front();
    lock.unlock();
    run_collective(collective, oldest, start);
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
  const auto has_transfers = [](const Collective& each) { return !each.transfers.empty(); };
  if (is_timed(device) && std::none_of(collectives.begin(), collectives.end(), has_transfers)) {
    work.timing = [collectives](Time time) {
      run_launch(collectives, &time);
      return time;
    };
  } else {
    work.run = [collectives] { run_launch(collectives, nullptr); };
  }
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
    add_to_running(collective, point);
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
    collective.communicator->charges->warm_up();
    by_device[collective.communicator->device].push_back(collective);
  }
  for (const auto& [device, collectives] : by_device) launch_on_device(device, collectives);
}

}  // namespace

ncclResult_t launch_group(std::vector<Collective> group) {
  if (group.empty()) return ncclSuccess;
  for (const Collective& each : group) check_transfers(each.transfers, each.communicator->rank);
  // Within a group, the order of the communicators is free to differ between ranks, and so is the
  // place of the transfers among the collectives.
  std::stable_sort(group.begin(), group.end(), [](const Collective& a, const Collective& b) {
    return std::pair(a.communicator->id, !a.transfers.empty()) <
           std::pair(b.communicator->id, !b.transfers.empty());
  });
  const Launching launching(group);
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
