#include "tests/harness/job.h"

#include <gtest/gtest.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <numeric>

#include "tcp/tcp_network.h"

namespace perseus {
namespace {

void close_links(Wiring& wiring) {
  for (const auto& [rank, fd] : std::exchange(wiring.links.sockets, {})) close(fd);
}

}  // namespace

int Team::index_of(int rank) const {
  const auto found = std::find(ranks.begin(), ranks.end(), rank);
  return found == ranks.end() ? -1 : static_cast<int>(found - ranks.begin());
}

Job::Job(const Plan& plan)
    : plan_(plan),
      network_(plan.quirks),
      wirings_(plan.host_of_rank.size()),
      engines_(plan.host_of_rank.size()) {
  const Topology topology = topology_of(0);
  for (int host = 0; host < topology.host_count(); ++host) {
    const std::vector<int>& ranks = topology.ranks_on(host);
    share_memory(ranks);
    if (host > 0 && !plan.tcp_sockets) link(0, ranks[0]);
    for (size_t i = 1; i < ranks.size(); ++i) link(ranks[0], ranks[i]);
  }
  if (plan.tcp_sockets) {
    control_ports_.emplace(size());
    data_ports_.emplace(size());
  }
  for (int rank = 0; topology.host_count() > 1 && rank < size(); ++rank) {
    plan.tcp_sockets ? link_over_tcp(rank)
                     : void(wirings_[rank].network = network_.as_seen_by(rank));
  }
  for (int rank = 0; rank < size(); ++rank) {
    if (rank == plan.puppet) continue;
    engines_[rank] = std::make_unique<Engine>(topology_of(rank), options_of(rank), wirings_[rank]);
    if (rank != plan.doomed) close_links(wirings_[rank]);
    if (control_ports_) control_ports_->let_go(rank);
  }
}

Job::~Job() {
  for (Wiring& wiring : wirings_) close_links(wiring);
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
  Options options{plan_.lanes,   plan_.two_level, plan_.fusion_bytes,
                  plan_.timeout, cores,           plan_.gpu};
  if (plan_.least_buffers) options.piece_bytes = 1;
  if (!plan_.status_socket.empty()) {
    options.status_socket = plan_.status_socket + std::to_string(rank);
    options.stacks = [] {
      return std::vector<Stack>{{{std::string(Plan::kFrameBytes, 'f')}, true, true}};
    };
  }
  return options;
}

void Job::link_over_tcp(int rank) {
  const Topology topology = topology_of(rank);
  TcpWiring data = data_ports_->wiring(rank, everyone().ranks, 2);
  data.most_sockets = plan_.tcp_sockets;
  wirings_[rank].network = std::make_shared<TcpNetwork>(std::move(data));
  std::vector<int> leaders{0};
  for (int host = 1; rank == 0 && host < topology.host_count(); ++host) {
    leaders.push_back(topology.ranks_on(host)[0]);
  }
  if (topology.local_rank() == 0)
    wirings_[rank].links.streams = control_ports_->wiring(rank, leaders);
}

int Job::break_connections() {
  int broken = 0;
  for (int rank = 0; rank < size(); ++rank) {
    broken += break_connections_to(control_ports_->port_of(rank));
    broken += break_connections_to(data_ports_->port_of(rank));
  }
  return broken;
}

// One mapping for all ranks, since ThreadSanitizer tells memory apart by its address.
void Job::share_memory(const std::vector<int>& ranks) {
  const MemoryLayout layout(topology_of(ranks[0]), options_of(ranks[0]));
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
  wirings_[rank].links.sockets.emplace_back(other, ends[0]);
  wirings_[other].links.sockets.emplace_back(rank, ends[1]);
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

Team Job::everyone() const {
  Team team{0, std::vector<int>(size())};
  std::iota(team.ranks.begin(), team.ranks.end(), 0);
  return team;
}

// The memory is a file's, or discarding it too early would do no harm.
Team Job::add_set(const std::vector<int>& ranks, bool replays, uint32_t whole) {
  const uint32_t set = ++set_count_;
  std::map<int, std::shared_ptr<Mapping>> memory_by_host;
  for (int rank : ranks) {
    const Topology topology = topology_of(rank);
    std::shared_ptr<Mapping>& memory = memory_by_host[topology.host()];
    if (!memory) {
      const int fd = memfd_create("set", 0);
      memory =
          std::make_shared<Mapping>(fd, 0, MemoryLayout(topology, options_of(rank)).lane_bytes);
      close(fd);
    }
    engines_[rank]->add_set(set, ranks, {memory, static_cast<int>(set), replays, whole});
  }
  return {set, ranks};
}

void Job::cut_off_the_doomed() {
  for (const auto& [rank, fd] : wirings_.at(plan_.doomed).links.sockets) shutdown(fd, SHUT_RDWR);
}

void Job::post_for(int rank, const std::vector<Ticket>& tickets) {
  const Wiring& wiring = wirings_.at(rank);
  const Topology topology = topology_of(rank);
  const Wakeup unheard;
  const Health health(topology, unheard);
  Board(wiring.memory->data(), topology, wiring.wake_fd, {}, health)
      .post(tickets.data(), tickets.size(), true);
}

void Job::puppet_posts(const Request& request) {
  post_for(plan_.puppet, {Operation(request, 0).ticket});
}

void Job::puppet_sends(const Frame& frame) {
  for (const auto& [rank, fd] : wirings_.at(plan_.puppet).links.sockets)
    SocketLink(rank, fd).send(frame);
}

// The lock is the board's first byte.
void Job::puppet_takes_board_lock() {
  auto& locked = *reinterpret_cast<std::atomic<bool>*>(wirings_.at(plan_.puppet).memory->data());
  while (locked.exchange(true)) std::this_thread::yield();
}

void Job::kill_puppet() { close_links(wirings_.at(plan_.puppet)); }

}  // namespace perseus
