#include "gpu/communicators.h"

#include <algorithm>
#include <future>
#include <sstream>

#include "support/napper.h"
#include "support/serial.h"
#include "support/stopwatch.h"
#include "support/threads.h"

namespace perseus {
namespace {

// Lanes whose collectives overlap share the blocks that one communicator may take.
constexpr int kMostBlocks = 64;

constexpr const char* kAdvice =
    ". NCCL_DEBUG=INFO tells more. Check PERSEUS_NCCL_NETWORK_INTERFACE and the size of /dev/shm, "
    "or do without NCCL: PERSEUS_GPU_TRANSPORT=cpu";

}  // namespace

struct Communicators::Membership {
  Group group;
  int leader;  // the rank that makes the id
  int size;
  int index;
  nccl::UniqueId id = {};
  const char* network = nullptr;  // NCCL's choice
};

// In an order that all ranks share, since joining waits for the other members.
auto Communicators::memberships(const Topology& t, const GpuRoute& route, int lane)
    -> std::vector<Membership> {
  std::vector<Membership> all;
  if (!route.two_level || lane == 0) all.push_back({kEveryone, 0, t.size(), t.rank()});
  if (route.two_level && t.local_size() > 1) {
    all.push_back({kThisHost, t.ranks_on(t.host())[0], t.local_size(), t.local_rank()});
  }
  if (route.two_level && t.local_rank() < t.smallest_host_size()) {
    all.push_back({kAcrossHosts, t.ranks_on(0)[t.local_rank()], t.host_count(), t.host()});
  }
  for (Membership& each : all) {
    if (!route.two_networks || each.group == kThisHost) continue;
    each.network = lane > 0 && lane == route.lanes - 1 ? "Socket" : "IB";
  }
  return all;
}

void Communicators::share_ids(std::vector<Membership>& all, Lane& lane, const nccl::Api& api) {
  Writer own;
  for (Membership& each : all) {
    if (each.index != 0) continue;
    if (const int result = api.get_unique_id(&each.id)) api.throw_error("at the start", result);
    own.number<int>(each.group);
    own.text({each.id.bytes, sizeof each.id.bytes});
  }
  const std::vector<std::string> messages = lane.gather(own.bytes());
  for (Membership& each : all) {
    Reader reader(messages[each.leader]);
    while (reader.number<int>() != each.group) reader.text();
    reader.text().copy(each.id.bytes, sizeof each.id.bytes);
  }
}

// Nothing can interrupt a rank that waits in NCCL's start-up for a lost one. So that runs on a
// thread of its own, which touches no tensor and can be left behind.
std::shared_ptr<Communicators> Communicators::connect(Lane& host_lane,
                                                      std::shared_ptr<Device> device, nccl::Api api,
                                                      const GpuRoute& route, int lane,
                                                      Duration limit, const Health& health) {
  std::vector<Membership> all = memberships(host_lane.topology(), route, lane);
  share_ids(all, host_lane, api);
  nccl::Config config;
  if (route.lanes > 1 && route.orders_launches) config.max_blocks = kMostBlocks / route.lanes;

  const auto made = std::make_shared<Communicators>(std::move(device), api);
  std::thread joining;
  try {
    const auto outcomes = std::make_shared<std::vector<std::promise<void>>>(all.size());
    std::vector<std::future<void>> joined;
    for (std::promise<void>& outcome : *outcomes) joined.push_back(outcome.get_future());
    joining = start_thread("perseus-connect", [made, all, config, outcomes] {
      size_t next = 0;
      try {
        for (; next < all.size(); (*outcomes)[next++].set_value()) made->join(all[next], config);
      } catch (const std::exception& error) {
        std::string cause = error.what();
        if (const char* network = all[next].network) {
          cause += std::string(", on the network \"") + network + "\" (PERSEUS_NCCL_ENABLE)";
        }
        (*outcomes)[next].set_exception(std::make_exception_ptr(GpuError(cause + kAdvice)));
      }
    });
    for (std::future<void>& each : joined) {
      for (Stopwatch waited; each.wait_for(kWatchInterval) != std::future_status::ready;) {
        health.check();
        if (waited.read() < limit) continue;
        std::ostringstream cause;
        cause << "NCCL did not connect within " << to_seconds(limit) << " s" << kAdvice;
        throw GpuError(cause.str());
      }
      each.get();
    }
  } catch (...) {
    if (joining.joinable()) joining.detach();
    throw;
  }
  joining.join();
  return made;
}

void Communicators::join(const Membership& member, nccl::Config config) {
  const Device::Scope scope(*device_);
  config.net_name = member.network;
  nccl::Comm comm = nullptr;
  const int result = api_.init(&comm, member.size, member.id, member.index, &config);
  if (result == nccl::kSuccess || result == nccl::kInProgress) {
    comms_[member.group] = comm;
    seats_[member.group] = {member.size, member.index};
  }
  settle(comm, result, "while connecting");
}

void Communicators::require_alive() const {
  if (aborted_.load()) throw GpuError("NCCL's communicators have been aborted");
}

int Communicators::state_of(nccl::Comm comm) {
  std::lock_guard lock(abort_mutex_);
  require_alive();
  int state;
  const int result = api_.get_async_error(comm, &state);
  return result == nccl::kSuccess ? state : result;
}

// With NCCL_COMM_BLOCKING=0 a call returns before it has taken effect.
void Communicators::settle(nccl::Comm comm, int result, const char* during) {
  for (Napper napper; result == nccl::kInProgress; napper.nap()) result = state_of(comm);
  if (result != nccl::kSuccess) api_.throw_error(during, result);
}

void Communicators::check() {
  for (nccl::Comm comm : comms_) {
    if (comm) settle(comm, state_of(comm), "during a collective");
  }
}

// An abort waits for the whole device, and so for the other communicators' collectives. In a group
// all are told first; an older NCCL gets a thread for each.
void Communicators::abort(const std::vector<Communicators*>& owners) {
  std::vector<std::unique_lock<std::mutex>> locks;
  std::vector<nccl::Comm> all;
  for (Communicators* owner : owners) {
    locks.emplace_back(owner->abort_mutex_);
    if (owner->aborted_.exchange(true)) continue;
    const auto& comms = owner->comms_;
    std::copy_if(comms.begin(), comms.end(), std::back_inserter(all), [](auto c) { return c; });
  }
  if (all.empty()) return;
  const nccl::Api& api = owners[0]->api_;
  const auto abort_all = [&](const std::vector<nccl::Comm>& comms) {
    owners[0]->device_->quietly([&] {
      if (comms.size() > 1) api.start_group();
      for (nccl::Comm comm : comms) api.abort(comm);
      if (comms.size() > 1) api.end_group();
    });
  };
  if (api.version >= nccl::kFirstToAbortInGroups) return abort_all(all);
  std::vector<std::thread> threads;
  for (nccl::Comm comm : all) {
    threads.push_back(start_thread("perseus-abort", [&, comm] { abort_all({comm}); }));
  }
  for (std::thread& thread : threads) thread.join();
}

}  // namespace perseus
