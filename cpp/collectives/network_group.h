#pragma once

#include <vector>

#include "collectives/cells.h"
#include "collectives/pipeline.h"

namespace perseus {

// Collectives among chosen ranks of the job, over a transport.
class NetworkGroup final : public Cells {
 public:
  NetworkGroup(Exchanger& exchanger, std::vector<int> members, int rank)
      : party_(exchanger, std::move(members), rank), pipeline_(party_) {}

  Party& party() { return party_; }
  Pipeline& pipeline() { return pipeline_; }

  // Member i owns blocks[i]; afterwards every member has them all.
  void share(const std::vector<Payload>& blocks);

 private:
  int own_index() const override { return party_.me(); }
  size_t cell_bytes() const override;
  std::byte* cell_to(int member) override { return party_.buffer() + member * cell_bytes(); }
  void swap_cells(const Lengths& sent, const Lengths& received) override;
  const std::byte* cell_from(int member) override {
    return cell_to(member == party_.me() ? member : size() + member);
  }

  void share_small(const std::vector<Payload>& blocks);
  void share_in_windows(const std::vector<Payload>& blocks, size_t longest);
  void broadcast(const Payload& block, int root);

  int size() const { return party_.size(); }

  Party party_;
  Pipeline pipeline_;
};

}  // namespace perseus
