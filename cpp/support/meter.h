#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "support/bell.h"
#include "support/per_process.h"

namespace perseus {

// What a process has done in all of its jobs, and what it waits for now. Any thread may call.
class Meter {
 public:
  // While the program is blocked, time counts as `exposed` if a transfer is under way, and else as
  // `waited`. The operation itself could not tell: one may be undecided because the lanes are full.
  struct Times {
    Duration waited{};
    Duration exposed{};
    Duration communicating{};
  };

  // Since a few steps ago.
  struct Pace {
    uint64_t steps;
    std::optional<Duration> step_time;  // their mean, from the second step on
    Duration since_last_step;
    Duration elapsed;
    Times times;
  };

  // A thread is blocked for as long as this lives.
  class Wait {
   public:
    struct Subject {
      std::string operation;
      std::string call_site;
    };
    // `describe` is called on another thread. The program goes on beside a passive wait.
    Wait(std::function<Subject()> describe, bool is_passive);
    Wait(const Wait&) = delete;
    ~Wait();

    Clock::time_point since() const { return since_; }
    bool is_passive() const { return is_passive_; }
    Subject subject() const { return describe_(); }

   private:
    friend class Meter;

    Meter& meter_ = per_process<Meter>();
    const std::function<Subject()> describe_;
    const bool is_passive_;
    Clock::time_point since_;
  };

  // Data moves for as long as this lives.
  class Transfer {
   public:
    Transfer() { meter_.count_transfers(1); }
    Transfer(const Transfer&) = delete;
    ~Transfer() { meter_.count_transfers(-1); }

   private:
    Meter& meter_ = per_process<Meter>();
  };

  struct Waiting {
    Wait::Subject subject;
    Duration duration;
    bool is_passive;
  };

  // Returns its number, from 1.
  uint64_t note_step();

  Times times();
  Pace pace();
  // The program's oldest wait, or else the oldest passive one.
  std::optional<Waiting> waiting();

  std::atomic<uint64_t> bytes_reduced{0};
  std::atomic<uint64_t> bytes_sent{0};
  std::atomic<uint64_t> bytes_received{0};
  std::atomic<uint64_t> resends{0};
  std::atomic<uint64_t> reconnects{0};

 private:
  struct Lap {
    Clock::time_point at;
    Times times;
  };

  void count_transfers(int change);
  Clock::time_point advance();

  std::mutex mutex_;
  Clock::time_point advanced_at_ = Clock::now();
  Times times_;
  int transfers_ = 0;
  int blocked_threads_ = 0;
  std::vector<const Wait*> waits_;
  uint64_t steps_ = 0;
  std::array<Lap, 11> laps_ = {Lap{advanced_at_, {}}};  // by step, in a ring
};

inline Meter& meter() { return per_process<Meter>(); }

}  // namespace perseus
