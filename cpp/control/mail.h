#pragma once

#include <array>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "support/topology.h"
#include "support/wakeup.h"

namespace perseus {

// A message from one rank to another, or a part of a long one.
struct Letter {
  enum Topic : uint8_t {
    kStatusQuestion,
    kStatusAnswer,
    kClockQuestion,
    kClockAnswer,
    kTimelineEvents,
    kTimelineStop,
    kTimelineComplete,
    kTopicCount,
  };

  int32_t from;
  int32_t to;
  Topic topic;
  bool is_last;
  std::string body;
};

// Carries the messages of those who watch a job over the control channel. They need no ticket and
// no lane, so they get through while the ranks are stuck. One rank's messages to another arrive in
// order, unless the job fails first.
class Mail {
 public:
  using Reader = std::function<void(int from, const std::string& body)>;

  Mail(const Topology& topology, const Wakeup& control) : topology_(topology), control_(control) {}

  // Before the control thread starts. That calls the reader, which must not block.
  void subscribe(Letter::Topic topic, Reader reader) { readers_[topic] = std::move(reader); }
  // Any thread may call. It does not block.
  void send(int to, Letter::Topic topic, std::string_view body = {});

  // For the control thread.
  void receive(const Letter& letter);
  std::vector<Letter> take_outgoing();
  void close();

 private:
  const Topology& topology_;
  const Wakeup& control_;
  std::array<Reader, Letter::kTopicCount> readers_;
  std::map<int, std::string> begun_;  // by sender

  std::mutex mutex_;
  std::vector<Letter> outgoing_;
  bool is_closed_ = false;
};

}  // namespace perseus
