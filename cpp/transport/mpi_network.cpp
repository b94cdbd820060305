#include "transport/mpi_network.h"

#include <algorithm>
#include <deque>
#include <stdexcept>
#include <utility>

#include "support/mapping.h"
#include "support/threads.h"

namespace perseus {
namespace {

constexpr Duration kBetweenProbes = std::chrono::milliseconds(5);
constexpr Duration kLongestBetweenProbes = std::chrono::milliseconds(100);
constexpr int kProbesAfterNudge = 20;
// A thread that sleeps gets a busy core back at once, and one that yields does not.
constexpr Duration kSpinBeforeNaps = std::chrono::microseconds(30);
constexpr Duration kShortestNap = std::chrono::microseconds(20);
constexpr Duration kLongestNap = std::chrono::milliseconds(1);

}  // namespace

class MpiNetwork::MpiTransport final : public Transport {
 public:
  MpiTransport(MpiNetwork& network, int tag, size_t capacity)
      : network_(network),
        communicator_(network.communicators_[tag % network.communicators_.size()]),
        tag_(tag / static_cast<int>(network.communicators_.size())),
        memory_(std::make_unique<Mapping>(capacity)) {}

  ~MpiTransport() override {
    std::lock_guard lock(network_.mutex_);
    network_.under_way_ -= requests_.size();
    if (!requests_.empty()) static_cast<void>(memory_.release());  // MPI may still write to it
  }

  std::byte* buffer() override { return memory_->data(); }

  void start(const std::vector<Transfer>& transfers) override {
    const MpiNetwork& n = network_;
    std::lock_guard lock(network_.mutex_);
    require_open();
    for (const auto& [peer, is_send, offset, bytes] : transfers) {
      Request& request = requests_.emplace_back();
      const auto begin = [&, peer = peer, at = buffer() + offset, bytes = bytes](auto call) {
        return call(at, static_cast<int>(bytes), n.byte_type_, peer, tag_, communicator_,
                    &request.handle);
      };
      request.error = is_send ? begin(n.mpi_.isend) : begin(n.mpi_.irecv);
      ++network_.under_way_;
    }
    network_.pause_ = kBetweenProbes;
    if (std::exchange(network_.is_asleep_, false)) network_.changed_.notify_one();
  }

  // MPI's own waits spin at full speed and cannot be interrupted.
  Progress wait(uint64_t count, Duration limit) override {
    const auto began = Clock::now();
    for (auto last_progress = began;;) {
      std::unique_lock lock(network_.mutex_);
      require_open();
      for (; done_ < count && is_done(requests_.front()); ++done_) {
        requests_.pop_front();
        --network_.under_way_;
        last_progress = Clock::now();
      }
      if (done_ >= count) return {done_};
      if (const int error = requests_.front().error) return {done_, network_.mpi_.text_of(error)};
      lock.unlock();
      const auto now = Clock::now();
      if (now - began >= limit) return {done_};
      if (now - began >= kSpinBeforeNaps) {
        std::this_thread::sleep_for(
            std::clamp((now - last_progress) / 32, kShortestNap, kLongestNap));
      }
    }
  }

 private:
  struct Request {
    MpiLibrary::Handle handle = 0;
    int error = 0;
  };

  void require_open() const {
    if (network_.is_over_) throw std::runtime_error("the transfer was aborted");
  }

  bool is_done(Request& request) const {
    int flag = 0;
    MpiLibrary::Status ignored;
    if (!request.error) request.error = network_.mpi_.test(&request.handle, &flag, &ignored);
    return flag && !request.error;
  }

  MpiNetwork& network_;
  const MpiLibrary::Handle communicator_;
  const int tag_;
  std::unique_ptr<Mapping> memory_;
  std::deque<Request> requests_;
  uint64_t done_ = 0;
};

MpiNetwork::MpiNetwork(MpiLibrary mpi, Communicators communicators, MpiLibrary::Handle byte_type,
                       int rank, bool has_threads)
    : mpi_(mpi),
      communicators_(communicators),
      byte_type_(byte_type),
      rank_(rank),
      has_threads_(has_threads),
      pause_(kLongestBetweenProbes),
      thread_(start_thread("perseus-mpi", [this] { run(); })) {}

// It takes no lock, so the thread may miss it. The peer then asks again.
void MpiNetwork::nudge() {
  probes_due_.store(kProbesAfterNudge);
  changed_.notify_one();
}

void MpiNetwork::abort() {
  std::lock_guard lock(mutex_);
  is_over_ = true;
  changed_.notify_one();
}

void MpiNetwork::close() {
  abort();
  if (thread_.joinable()) thread_.join();
}

std::unique_ptr<Transport> MpiNetwork::open(int tag, size_t capacity) {
  return std::make_unique<MpiTransport>(*this, tag, capacity);
}

// MPI moves bytes only while it is called, and a lane may be waiting inside its host. The probe is
// for a message from this rank, which never comes: finding one would make no progress.
void MpiNetwork::run() {
  const auto is_called = [this] { return is_over_ || !is_asleep_ || probes_due_.load() > 0; };
  for (std::unique_lock lock(mutex_); !is_over_;) {
    const bool is_nudged = probes_due_.load() > 0;
    probes_due_ -= is_nudged;
    is_asleep_ = under_way_ == 0 && !is_nudged;
    if (!is_asleep_) {
      changed_.wait_for(lock, kBetweenProbes, [this] { return is_over_; });
    } else if (!has_threads_) {
      changed_.wait(lock, is_called);
      continue;
    } else if (changed_.wait_for(lock, pause_, is_called)) {
      continue;
    } else {
      pause_ = std::min(pause_ * 5 / 4, kLongestBetweenProbes);
    }
    int ignored;
    MpiLibrary::Status none;
    if (!is_over_ && (has_threads_ || is_nudged || under_way_ > 0)) {
      mpi_.iprobe(rank_, 0, communicators_[0], &ignored, &none);
    }
  }
}

}  // namespace perseus
