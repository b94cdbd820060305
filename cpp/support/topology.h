#pragma once

#include <string>
#include <vector>

namespace perseus {

// Which rank runs where. A host's leader is its lowest rank; host 0 is the host of rank 0.
class Topology {
 public:
  Topology(int rank, std::vector<int> host_of_rank, std::vector<std::string> host_names);

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(host_of_rank_.size()); }
  int host() const { return host_of(rank_); }
  int host_of(int rank) const { return host_of_rank_.at(rank); }
  int host_count() const { return static_cast<int>(ranks_on_.size()); }
  const std::vector<int>& ranks_on(int host) const { return ranks_on_[host]; }
  int local_rank() const { return local_rank_; }
  int local_size() const { return static_cast<int>(ranks_on(host()).size()); }
  int smallest_host_size() const;

  // Some ranks, this one among them, numbered from 0 in their rising order.
  Topology subset(const std::vector<int>& ranks) const;
  int job_rank(int rank) const { return job_ranks_.at(rank); }
  const std::vector<int>& job_ranks() const { return job_ranks_; }
  int from_job_rank(int job_rank) const;

  // For a job of some of a program's ranks: their numbers in the program.
  void show_as(std::vector<int> numbers) { shown_ = std::move(numbers); }

  int shown(int rank) const { return shown_.at(rank); }
  const std::string& host_name_of(int rank) const { return host_names_[host_of(rank)]; }
  // "rank 2 on host b". Messages always give a rank's number in the whole program.
  std::string who(int rank) const;
  // "rank 3", or "ranks 0-2, 5", from ranks in rising order.
  std::string list(const std::vector<int>& members) const;
  std::string list_all() const;

 private:
  int rank_;
  int local_rank_ = 0;
  std::vector<int> host_of_rank_;
  std::vector<std::string> host_names_;
  std::vector<std::vector<int>> ranks_on_;
  std::vector<int> job_ranks_;
  std::vector<int> shown_;
};

}  // namespace perseus
