#pragma once

#include <sys/eventfd.h>

#include <system_error>

#include "support/descriptor.h"

namespace perseus {

// Ends the poll() of a thread that watches fd().
class Wakeup {
 public:
  Wakeup() {
    const int fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (fd < 0) throw std::system_error(errno, std::generic_category(), "making an eventfd");
    event_ = Descriptor::adopt(fd);
  }

  int fd() const { return event_.get(); }
  void ring() const { eventfd_write(fd(), 1); }

 private:
  Descriptor event_;
};

}  // namespace perseus
