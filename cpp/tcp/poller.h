#pragma once

#include <functional>
#include <unordered_map>

#include "support/descriptor.h"

namespace perseus {

// Calls a handler for each descriptor that is ready. A handler may be called in vain.
class Poller {
 public:
  using Handler = std::function<void()>;

  Poller();

  // Readable while dispatch() has something to do.
  int fd() const { return epoll_.get(); }
  // Does not block.
  void dispatch();

  // A descriptor that is watched for as long as it lives.
  class Entry {
   public:
    Entry(Poller& poller, Descriptor descriptor, Handler handler);
    Entry(const Entry&) = delete;
    ~Entry();

    int fd() const { return descriptor_.get(); }
    void hand_to(Handler handler) { poller_.handlers_[fd()] = std::move(handler); }
    // Of epoll's. At first it is EPOLLIN.
    void listen_for(uint32_t events);

   private:
    Poller& poller_;
    const Descriptor descriptor_;
    uint32_t events_;
  };

 private:
  void change(int how, int fd, uint32_t events);

  const Descriptor epoll_;
  std::unordered_map<int, Handler> handlers_;
};

}  // namespace perseus
