#include "tcp/poller.h"

#include <sys/epoll.h>

#include <system_error>
#include <utility>

namespace perseus {

Poller::Poller() : epoll_(adopt_or_throw(epoll_create1(EPOLL_CLOEXEC), "making an epoll")) {}

void Poller::dispatch() {
  epoll_event events[64];
  const int count = epoll_wait(fd(), events, std::size(events), 0);
  for (int i = 0; i < count; ++i) {
    const auto found = handlers_.find(events[i].data.fd);
    if (found != handlers_.end()) Handler(found->second)();  // a copy, since it may remove itself
  }
}

void Poller::change(int how, int fd, uint32_t events) {
  epoll_event event{events, {}};
  event.data.fd = fd;
  if (epoll_ctl(this->fd(), how, fd, &event) != 0) {
    throw std::system_error(errno, std::generic_category(), "watching a socket");
  }
}

Poller::Entry::Entry(Poller& poller, Descriptor descriptor, Handler handler)
    : poller_(poller), descriptor_(std::move(descriptor)), events_(EPOLLIN) {
  poller_.change(EPOLL_CTL_ADD, fd(), events_);
  hand_to(std::move(handler));
}

// Closing is not enough while a child that is being spawned has a copy.
Poller::Entry::~Entry() {
  epoll_ctl(poller_.fd(), EPOLL_CTL_DEL, fd(), nullptr);
  poller_.handlers_.erase(fd());
}

void Poller::Entry::listen_for(uint32_t events) {
  if (std::exchange(events_, events) != events) poller_.change(EPOLL_CTL_MOD, fd(), events);
}

}  // namespace perseus
