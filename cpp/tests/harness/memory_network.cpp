#include "tests/harness/memory_network.h"

#include <cstring>
#include <stdexcept>
#include <thread>

namespace perseus {

class MemoryNetwork::End : public Transport {
 public:
  End(MemoryNetwork& network, int rank, int tag, size_t capacity)
      : network_(network),
        rank_(rank),
        tag_(tag),
        capacity_(capacity),
        buffer_(new std::byte[capacity]) {}

  std::byte* buffer() override { return buffer_.get(); }

  void start(const std::vector<Transfer>& transfers) override {
    std::lock_guard lock(network_.mutex_);
    ++network_.exchanges_;
    for (const Transfer& each : transfers) {
      if (each.bytes == 0 || each.bytes > Transfer::kMostBytes ||
          each.offset + each.bytes > capacity_) {
        throw std::logic_error("a transfer is empty, too long or leaves the buffer");
      }
      const Route route =
          each.is_send ? Route{tag_, rank_, each.peer} : Route{tag_, each.peer, rank_};
      network_.sent_[rank_].bytes += each.is_send * each.bytes;
      network_.sent_[rank_].messages += each.is_send;
      Wire& wire = network_.wires_[route];
      auto& queue = each.is_send ? wire.sends : wire.receives;
      queue.push_back({buffer_, each});
      awaited_.emplace_back(route, wire.moved + queue.size());
    }
    ends_of_exchanges_.push_back(done_ + awaited_.size());
    network_.most_under_way_ = std::max(network_.most_under_way_, ends_of_exchanges_.size());
    network_.changed_.notify_all();
  }

  Progress wait(uint64_t count, Duration limit) override {
    std::unique_lock lock(network_.mutex_);
    network_.changed_.wait_for(lock, limit, [&] {
      if (network_.is_cut_) return true;
      for (; done_ < count && move_up_to(awaited_.front().first, awaited_.front().second);
           ++done_) {
        awaited_.pop_front();
      }
      return done_ == count;
    });
    if (network_.is_cut_) return {done_, "it was cut"};
    while (!ends_of_exchanges_.empty() && ends_of_exchanges_.front() <= done_) {
      ends_of_exchanges_.pop_front();
    }
    lock.unlock();
    if (rank_ == network_.quirks_.slow_rank) {
      std::this_thread::sleep_for(std::chrono::milliseconds(30));
    }
    return {done_};
  }

 private:
  bool move_up_to(const Route& route, size_t count) {
    if (network_.black_holes_.count({std::get<1>(route), std::get<2>(route)})) return false;
    Wire& wire = network_.wires_[route];
    for (; wire.moved < count && !wire.sends.empty() && !wire.receives.empty(); ++wire.moved) {
      const Wire::Half from = wire.sends.front(), to = wire.receives.front();
      const size_t bytes = from.transfer.bytes;
      if (bytes != to.transfer.bytes) throw std::logic_error("the peers differ on a length");
      std::memcpy(&to.buffer[to.transfer.offset], &from.buffer[from.transfer.offset], bytes);
      network_.bytes_moved_ += bytes;
      wire.sends.pop_front();
      wire.receives.pop_front();
    }
    return wire.moved >= count;
  }

  MemoryNetwork& network_;
  int rank_;
  int tag_;
  size_t capacity_;
  std::shared_ptr<std::byte[]> buffer_;  // not zeroed, which a sanitizer takes long over
  std::deque<std::pair<Route, size_t>> awaited_;
  std::deque<uint64_t> ends_of_exchanges_;
  uint64_t done_ = 0;
};

class MemoryNetwork::Port : public Network {
 public:
  Port(MemoryNetwork& network, int rank) : network_(network), rank_(rank) {}

  std::unique_ptr<Transport> open(int tag, size_t capacity) override {
    return std::make_unique<End>(network_, rank_, tag, capacity);
  }

 private:
  MemoryNetwork& network_;
  int rank_;
};

std::shared_ptr<Network> MemoryNetwork::as_seen_by(int rank) {
  return std::make_shared<Port>(*this, rank);
}

void MemoryNetwork::cut() {
  std::lock_guard lock(mutex_);
  is_cut_ = true;
  changed_.notify_all();
}

void MemoryNetwork::black_hole(int from, int to) {
  std::lock_guard lock(mutex_);
  black_holes_.emplace(from, to);
}

std::map<int, MemoryNetwork::Sent> MemoryNetwork::take_sent() {
  std::lock_guard lock(mutex_);
  return std::exchange(sent_, {});
}

size_t MemoryNetwork::bytes_moved() {
  std::lock_guard lock(mutex_);
  return bytes_moved_;
}

size_t MemoryNetwork::most_under_way() {
  std::lock_guard lock(mutex_);
  return most_under_way_;
}

size_t MemoryNetwork::exchanges() {
  std::lock_guard lock(mutex_);
  return exchanges_;
}

}  // namespace perseus
