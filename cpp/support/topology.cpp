#include "support/topology.h"

#include <algorithm>
#include <numeric>

namespace perseus {

Topology::Topology(int rank, std::vector<int> host_of_rank, std::vector<std::string> host_names)
    : rank_(rank),
      host_of_rank_(std::move(host_of_rank)),
      host_names_(std::move(host_names)),
      ranks_on_(host_names_.size()) {
  for (int other = 0; other < size(); ++other) {
    auto& neighbours = ranks_on_.at(host_of(other));
    if (other == rank_) local_rank_ = static_cast<int>(neighbours.size());
    neighbours.push_back(other);
    job_ranks_.push_back(other);
  }
  shown_ = job_ranks_;
}

int Topology::smallest_host_size() const {
  size_t smallest = host_of_rank_.size();
  for (const auto& ranks : ranks_on_) smallest = std::min(smallest, ranks.size());
  return static_cast<int>(smallest);
}

Topology Topology::subset(const std::vector<int>& ranks) const {
  std::vector<int> hosts;
  std::vector<std::string> names;
  std::vector<int> host_of_member;
  for (int rank : ranks) {
    const auto known = std::find(hosts.begin(), hosts.end(), host_of(rank));
    host_of_member.push_back(static_cast<int>(known - hosts.begin()));
    if (known != hosts.end()) continue;
    hosts.push_back(host_of(rank));
    names.push_back(host_names_[host_of(rank)]);
  }
  const auto own = std::find(ranks.begin(), ranks.end(), rank_) - ranks.begin();
  Topology subset(static_cast<int>(own), std::move(host_of_member), std::move(names));
  subset.job_ranks_ = ranks;
  for (size_t member = 0; member < ranks.size(); ++member) {
    subset.shown_[member] = shown_.at(ranks[member]);
  }
  return subset;
}

int Topology::from_job_rank(int job_rank) const {
  return static_cast<int>(std::find(job_ranks_.begin(), job_ranks_.end(), job_rank) -
                          job_ranks_.begin());
}

std::string Topology::who(int rank) const {
  return "rank " + std::to_string(shown(rank)) + " on host " + host_name_of(rank);
}

std::string Topology::list_all() const {
  std::vector<int> members(size());
  std::iota(members.begin(), members.end(), 0);
  return list(members);
}

std::string Topology::list(const std::vector<int>& members) const {
  std::vector<int> ranks;
  for (int member : members) ranks.push_back(shown_.at(member));
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    if (first > 0) text += ", ";
    text += std::to_string(ranks[first]);
    if (last > first) text += "-" + std::to_string(ranks[last]);
  }
  return text;
}

}  // namespace perseus
