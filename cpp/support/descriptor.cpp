#include "support/descriptor.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <set>
#include <system_error>

namespace perseus {
namespace {

struct Registry {
  std::mutex mutex;
  std::set<int*> open;
};

Registry& registry();

void close_all_in_child() {
  for (int* fd : registry().open) {
    close(*fd);
    *fd = -1;
  }
  registry().mutex.unlock();
}

Registry& registry() {
  // Never destroyed, since threads may outlive static destructors.
  static Registry* const instance = [] {
    pthread_atfork([] { registry().mutex.lock(); }, [] { registry().mutex.unlock(); },
                   close_all_in_child);
    return new Registry;
  }();
  return *instance;
}

}  // namespace

Descriptor Descriptor::duplicate(int fd) {
  std::lock_guard lock(registry().mutex);
  const int copy = fcntl(fd, F_DUPFD_CLOEXEC, 0);
  if (copy < 0) throw std::system_error(errno, std::generic_category(), "duplicating a socket");
  return Descriptor(copy);
}

Descriptor Descriptor::adopt(int fd) {
  std::lock_guard lock(registry().mutex);
  return Descriptor(fd);
}

Descriptor adopt_or_throw(int fd, const char* what) {
  if (fd < 0) throw std::system_error(errno, std::generic_category(), what);
  return Descriptor::adopt(fd);
}

Descriptor::Descriptor(int fd) : fd_(new int(fd)) { registry().open.insert(fd_.get()); }

void Descriptor::Close::operator()(int* fd) const {
  std::lock_guard lock(registry().mutex);
  registry().open.erase(fd);
  if (*fd >= 0) close(*fd);
  delete fd;
}

}  // namespace perseus
