#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <thread>

#include "control/mail.h"
#include "monitor/stack.h"

namespace perseus {

// Answers `perseus status`, on a thread that needs neither the GIL nor the engine's lock.
//
// A client connects to an abstract Unix socket, and sends one byte: '1' for stacks, or else '0'.
// It gets a line of JSON that lists the job's ranks, and then one from each rank as that answers
// the question in the mail. The client decides how long to wait for those.
class StatusServer {
 public:
  // With no name it does nothing.
  StatusServer(const Topology& topology, Mail& mail, const std::string& name, StackSource stacks);
  ~StatusServer() { stop(); }

  void stop();

 private:
  struct Client {
    Descriptor socket;
    bool has_asked = false;
    std::string unsent = {};
  };

  void run();
  void wait_for_events();
  void accept_client();
  bool serve(uint64_t id, Client& client);
  void read_mail();

  const Topology& topology_;
  Mail& mail_;
  const StackSource stacks_;
  Descriptor listener_;
  std::optional<Wakeup> wakeup_;
  std::map<uint64_t, Client> clients_;
  uint64_t client_count_ = 0;

  std::mutex mutex_;
  std::vector<Letter> inbox_;
  std::atomic<bool> stopping_{false};
  std::thread thread_;
};

}  // namespace perseus
