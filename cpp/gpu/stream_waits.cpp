#include "gpu/stream_waits.h"

namespace perseus {

void StreamWaits::add(Item item) {
  std::lock_guard lock(mutex_);
  items_.push_back(std::move(item));
}

void StreamWaits::poll() {
  std::unique_lock lock(mutex_);
  for (; !items_.empty() && items_.front().is_over(); items_.pop_front()) end_wait();
  if (items_.empty() || waiting_) return;
  const Item& first = items_.front();
  lock.unlock();
  const Device::Scope scope(*first.device);
  if (first.device->has_passed(first.reached)) waiting_.emplace(first.describe, false);
}

void StreamWaits::clear() {
  std::lock_guard lock(mutex_);
  end_wait();
  items_.clear();
}

void StreamWaits::end_wait() {
  if (waiting_) timeline_.end_wait(*waiting_);
  waiting_.reset();
}

}  // namespace perseus
