#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <tuple>

#include "support/health.h"
#include "transport/transport.h"

namespace perseus {

// "Have you started your end of this transfer?", or the answer. It goes by the control channel.
struct Inquiry {
  enum Answer : uint16_t { kAsked, kNo, kYes };

  int32_t from;
  int32_t to;
  int32_t tag;
  uint16_t asker_sends;
  Answer answer;
  uint64_t number;  // among those of this tag between the two, in this direction
};

// Tells a broken link from a peer that is late. A transfer may wait for hours for its other end, so
// only one that both ends have started has a deadline. Any thread may call.
class Watch {
 public:
  Watch(const Topology& job, Health& health, const Wakeup& control, Duration timeout,
        Network* network)
      : job_(job), health_(health), control_(control), timeout_(timeout), network_(network) {}

  Duration timeout() const { return timeout_; }
  const Health& health() const { return health_; }
  bool is_on_another_host(int peer) const { return job_.host_of(peer) != job_.host(); }

  // Once the transfers have started. Returns the question for each.
  std::vector<Inquiry> note_started(int tag, const std::vector<Transfer>& transfers);
  void ask(const Inquiry& question);
  // Whether the peer had started, if it has answered since the last call.
  std::optional<bool> take_answer(const Inquiry& question);

  // These end the job, naming both ranks.
  [[noreturn]] void fail_stuck(int peer, const std::string& trouble);
  [[noreturn]] void fail_broken(int peer, const std::string& error);

  // For the control thread.
  void receive(Inquiry inquiry);
  std::vector<Inquiry> take_outgoing();

 private:
  [[noreturn]] void fail(Failure::Kind kind, int peer, const std::string& why);

  const Topology& job_;
  Health& health_;
  const Wakeup& control_;
  const Duration timeout_;
  Network* const network_;  // null on a single host

  std::mutex mutex_;
  std::map<std::tuple<int, int, bool>, uint64_t> started_;  // by tag, peer and whether it sends
  std::map<std::pair<int, int>, Inquiry> answers_;          // the latest, by tag and peer
  std::vector<Inquiry> outgoing_;
};

}  // namespace perseus
