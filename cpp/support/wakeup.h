#pragma once

#include <sys/eventfd.h>

#include <system_error>

#include "support/descriptor.h"

namespace perseus {

// Ends the poll() of a thread that watches fd().
class Wakeup {
 public:
  Wakeup() : event_(adopt_or_throw(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "making an eventfd")) {}

  int fd() const { return event_.get(); }
  void ring() const { eventfd_write(fd(), 1); }

 private:
  Descriptor event_;
};

}  // namespace perseus
