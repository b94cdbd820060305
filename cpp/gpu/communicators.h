#pragma once

#include <array>
#include <atomic>
#include <mutex>

#include "collectives/lane.h"
#include "gpu/device.h"
#include "gpu/options.h"
#include "support/health.h"

namespace perseus {

// The NCCL communicators of one GPU lane. One thread launches on them; any thread may abort them.
class Communicators {
 public:
  // In two levels only lane 0 has kEveryone, which broadcasts and gathers use.
  enum Group { kEveryone, kThisHost, kAcrossHosts, kGroupCount };

  // All ranks of `host_lane` call this together. It throws if the job fails meanwhile, or after
  // `limit`.
  static std::shared_ptr<Communicators> connect(Lane& host_lane, std::shared_ptr<Device> device,
                                                nccl::Api api, const GpuRoute& route, int lane,
                                                Duration limit, const Health& health);

  Communicators(std::shared_ptr<Device> device, nccl::Api api)
      : device_(std::move(device)), api_(api) {}
  ~Communicators() { abort({this}); }

  // The size is 0 for a group that this rank is not in.
  struct Seat {
    int size = 0;
    int index = 0;
  };
  Seat seat_in(Group group) const { return seats_[group]; }

  // Calls `enqueue(api, communicator)`, which returns NCCL's result.
  template <typename Enqueue>
  void launch(Group group, Enqueue enqueue) {
    require_alive();
    settle(comms_[group], enqueue(api_, comms_[group]), "in a collective");
  }

  // Launches `enqueue(api, communicator, index)` for each index, as one.
  template <typename Enqueue>
  void launch_group(Group group, int count, Enqueue enqueue) {
    launch(group, [&](const nccl::Api& api, nccl::Comm comm) {
      int result = api.start_group();
      if (result != nccl::kSuccess) return result;
      const auto is_good = [&] { return result == nccl::kSuccess || result == nccl::kInProgress; };
      for (int index = 0; index < count && is_good(); ++index) result = enqueue(api, comm, index);
      const int ending = api.end_group();
      return is_good() ? ending : result;
    });
  }

  // Throws if a collective has failed.
  void check();

  // Ends the collectives that are running, and frees everything. Unlike ncclCommDestroy it waits
  // for no other rank, so it serves an orderly end too.
  static void abort(const std::vector<Communicators*>& owners);

 private:
  struct Membership;
  static std::vector<Membership> memberships(const Topology&, const GpuRoute&, int lane);
  static void share_ids(std::vector<Membership>&, Lane&, const nccl::Api&);
  void join(const Membership& membership, nccl::Config config);

  void require_alive() const;
  int state_of(nccl::Comm comm);
  void settle(nccl::Comm comm, int result, const char* during);

  const std::shared_ptr<Device> device_;
  const nccl::Api api_;
  std::array<nccl::Comm, kGroupCount> comms_ = {};
  std::array<Seat, kGroupCount> seats_ = {};
  std::mutex abort_mutex_;
  std::atomic<bool> aborted_{false};
};

}  // namespace perseus
