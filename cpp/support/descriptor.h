#pragma once

#include <memory>

namespace perseus {

// Owns a file descriptor. A forked child loses its copy at once: otherwise a DataLoader worker
// would hold a dead rank's sockets open, and the other ranks would not notice the death.
class Descriptor {
 public:
  Descriptor() = default;

  // The caller keeps, and closes, its own `fd`.
  static Descriptor duplicate(int fd);
  static Descriptor adopt(int fd);

  int get() const { return fd_ ? *fd_ : -1; }

 private:
  explicit Descriptor(int fd);

  struct Close {
    void operator()(int* fd) const;
  };
  std::unique_ptr<int, Close> fd_;
};

// Takes what a system call has returned, and throws if that is an error.
Descriptor adopt_or_throw(int fd, const char* what);

}  // namespace perseus
