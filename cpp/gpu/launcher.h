#pragma once

#include <condition_variable>
#include <deque>
#include <list>
#include <thread>
#include <unordered_set>

#include "gpu/gpu_lane.h"

namespace perseus {

// What the GPU path needs of the engine. They are called with no lock held.
struct GpuHooks {
  // Calls `resume` once all ranks have asked with this number, at one place in the agreed order.
  std::function<void(uint64_t number, std::function<void()> resume)> agree;
  std::function<void(const std::exception&)> fail;
  // This rank has waited for NCCL for the whole timeout.
  std::function<void()> report_stall;
};

// Runs collectives over NCCL. One thread launches them all, in the order in which they were pushed,
// and polls for their ends. Which lane a piece takes, and whether it is compressed, follows from
// that order alone, so it is the same on all ranks.
class Launcher {
 public:
  using Done = std::function<void(bool succeeded)>;

  // Allocates all that it will ever need: to allocate later could wait for a collective.
  Launcher(LaneSetting setting, int lanes, size_t buffer_bytes, const Health& health,
           const GpuHooks& hooks);
  ~Launcher();

  void start(std::shared_ptr<Communicators> communicators);

  // `done` is called when the GPU has let go of the tensors. Returns false after a failure.
  bool push(Collective collective, std::vector<Mark> ready, Done done);

  // For the Watchdog's thread.
  struct Status {
    uint64_t progress;  // rises with each piece that ends, and when work comes after a pause
    bool has_work;
    bool awaits_caller;  // the oldest flight is behind something in the caller's stream
  };
  Status status();
  // After a failure. Returns whether all work has been given back within `patience`.
  bool wind_up(Duration patience);
  void abort_communicators();

 private:
  struct Work {
    Collective collective;
    std::vector<Mark> ready;
    Done done;
    std::vector<Piece> pieces;
    size_t unfinished = 0;
    bool follows_all = false;  // it writes a tensor that earlier work, or itself, writes too
  };
  using Works = std::list<Work>;

  struct Step {
    Works::iterator work;
    size_t piece;
    bool is_resend = false;
  };
  struct Flight {
    Step step;
    uint64_t number;
    Packer* packer;
    Mark end;
  };
  struct Track {
    GpuLane lane;
    std::vector<Packer> packers;  // taken in turn
    std::deque<Flight> flights = {};
    size_t launches = 0;
  };

  void serve();
  bool launch_next();
  Compress compression_for(const Step& step);
  bool land_finished();
  void land(const Flight& flight);
  void finish(Works::iterator work);
  void give_up();

  LaneSetting setting_;
  const Health& health_;
  const GpuHooks& hooks_;

  // The launching thread's.
  std::deque<Track> tracks_;
  Backoff backoff_;
  uint64_t launches_ = 0;

  std::mutex mutex_;
  std::condition_variable changed_;
  Works works_;
  std::deque<Step> waiting_;
  std::map<uint64_t, Works::iterator> begun_;  // by the number of the flight
  std::unordered_multiset<const std::byte*> outputs_;
  uint64_t progress_ = 0;
  bool closed_ = false;
  bool wound_up_ = false;

  std::thread thread_;
};

}  // namespace perseus
