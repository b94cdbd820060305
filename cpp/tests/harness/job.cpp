#include "tests/harness/job.h"

#include <gtest/gtest.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>

namespace perseus {
namespace {

void close_links(Wiring& wiring) {
  for (const auto& [rank, fd] : std::exchange(wiring.links, {})) close(fd);
}

}  // namespace

Job::Job(const Plan& plan)
    : plan_(plan),
      network_(plan.quirks),
      wirings_(plan.host_of_rank.size()),
      engines_(plan.host_of_rank.size()) {
  const Topology topology = topology_of(0);
  for (int host = 0; host < topology.host_count(); ++host) {
    const std::vector<int>& ranks = topology.ranks_on(host);
    share_memory(ranks);
    if (host > 0) link(0, ranks[0]);
    for (size_t i = 1; i < ranks.size(); ++i) link(ranks[0], ranks[i]);
  }
  const size_t capacity = plan.least_buffers ? NetworkGroup::least_capacity(size())
                                             : Layout(topology, options_of(0)).transport_bytes;
  for (int rank = 0; rank < size(); ++rank) {
    for (int lane = 0; topology.host_count() > 1 && lane < plan.lanes; ++lane) {
      wirings_[rank].transports.push_back(network_.connect(rank, lane, capacity));
    }
  }
  for (int rank = 0; rank < size(); ++rank) {
    if (rank == plan.puppet) continue;
    engines_[rank] = std::make_unique<Engine>(topology_of(rank), options_of(rank), wirings_[rank]);
    close_links(wirings_[rank]);
  }
}

Job::~Job() {
  if (plan_.puppet >= 0) kill_puppet();
  engines_.clear();
  for (int fd : wake_fds_) close(fd);
}

Topology Job::topology_of(int rank) const {
  const std::vector<int>& hosts = plan_.host_of_rank;
  std::vector<std::string> names(*std::max_element(hosts.begin(), hosts.end()) + 1);
  for (size_t host = 0; host < names.size(); ++host) names[host] = "h" + std::to_string(host);
  return {rank, hosts, names};
}

Options Job::options_of(int rank) const {
  const int cores = plan_.cores[std::min<size_t>(rank, plan_.cores.size() - 1)];
  return {plan_.lanes, plan_.two_level, plan_.fusion_bytes, plan_.timeout, cores, plan_.gpu};
}

// One mapping for all ranks, since ThreadSanitizer tells memory apart by its address.
void Job::share_memory(const std::vector<int>& ranks) {
  const Layout layout(topology_of(ranks[0]), options_of(ranks[0]));
  const auto memory = std::make_shared<Mapping>(layout.shared_bytes);
  wake_fds_.push_back(eventfd(0, EFD_NONBLOCK));
  for (int rank : ranks) {
    wirings_[rank].memory = memory;
    wirings_[rank].wake_fd = wake_fds_.back();
  }
}

void Job::link(int rank, int other) {
  int ends[2];
  ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
  wirings_[rank].links.emplace_back(other, ends[0]);
  wirings_[other].links.emplace_back(rank, ends[1]);
}

void Job::on_each_rank(const std::function<void(int, Engine&)>& body) {
  std::vector<std::thread> threads;
  for (int rank = 0; rank < size(); ++rank) {
    if (rank == plan_.puppet) continue;
    threads.emplace_back([&, rank] {
      SCOPED_TRACE("rank " + std::to_string(rank));
      try {
        body(rank, *engines_[rank]);
      } catch (const std::exception& error) {
        ADD_FAILURE() << error.what();
        engines_[rank]->shutdown();  // or the others would wait for this rank
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
}

void Job::puppet_posts(const Request& request) {
  const Wiring& wiring = wirings_.at(plan_.puppet);
  const Health health;
  const Operation operation(request, 0);
  Board(wiring.memory->data(), topology_of(plan_.puppet), wiring.wake_fd, {}, health)
      .post(&operation.ticket, 1, true);
}

void Job::puppet_sends(const Frame& frame) {
  for (const auto& [rank, fd] : wirings_.at(plan_.puppet).links) Link(rank, fd).send(frame);
}

// The lock is the board's first byte.
void Job::puppet_takes_board_lock() {
  auto& locked = *reinterpret_cast<std::atomic<bool>*>(wirings_.at(plan_.puppet).memory->data());
  while (locked.exchange(true)) std::this_thread::yield();
}

void Job::kill_puppet() { close_links(wirings_.at(plan_.puppet)); }

}  // namespace perseus
