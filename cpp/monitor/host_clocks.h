#pragma once

#include <mutex>
#include <optional>
#include <vector>

#include "control/mail.h"
#include "support/bell.h"

namespace perseus {

// Tells rank 0 how far the other hosts' clocks are ahead of its own. As in NTP, a leader is taken
// to have read its clock halfway through a round trip, so the shortest trip is the best.
class HostClocks {
 public:
  HostClocks(const Topology& topology, Mail& mail);

  // On rank 0, now and then, since clocks drift.
  void measure();
  // Nothing before a host's first round trip. It is rough until `is_settled`.
  std::optional<Duration> lead_of(int host);
  bool is_settled(int host);

 private:
  struct Estimate {
    Duration lead{};
    Duration round_trip{};
    Clock::time_point made_at{};
    int trips = 0;
  };

  void ask(int leader);
  void note_answer(int leader, const std::string& body);

  const Topology& topology_;
  Mail& mail_;
  std::mutex mutex_;
  std::vector<Estimate> estimates_;  // by host
};

}  // namespace perseus
