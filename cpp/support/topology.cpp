#include "support/topology.h"

#include <algorithm>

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
  }
}

int Topology::smallest_host_size() const {
  size_t smallest = host_of_rank_.size();
  for (const auto& ranks : ranks_on_) smallest = std::min(smallest, ranks.size());
  return static_cast<int>(smallest);
}

std::string Topology::who(int rank) const {
  return "rank " + std::to_string(rank) + " on host " + host_names_[host_of(rank)];
}

std::string list_ranks(const std::vector<int>& ranks) {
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
