#pragma once

#include <vector>

#include "collectives/codec.h"

namespace perseus {

// A medium in which each member of a group has a cell for every other one. It is all that the
// collectives need in which a member gets something else from each of the others.
class Cells {
 public:
  // Member i is to get sends[i].in, and what it has for this one goes to receives[i].out.
  // A pair whose segments are empty is left out. `longest` is over all pairs of the group.
  void alltoall(const std::vector<Segment>& sends, const std::vector<Segment>& receives,
                size_t longest);

  // Member i gets the reduction of everyone's blocks[i].in, in its blocks[i].out.
  void reduce_scatter(const std::vector<Segment>& blocks, const Reduction& reduction);

 protected:
  using Lengths = std::vector<size_t>;

  ~Cells() = default;

  virtual int own_index() const = 0;
  virtual size_t cell_bytes() const = 0;
  virtual std::byte* cell_to(int member) = 0;
  // All members call this together. The cells from the others then hold what they wrote.
  virtual void swap_cells(const Lengths& sent, const Lengths& received) = 0;
  virtual const std::byte* cell_from(int member) = 0;
};

}  // namespace perseus
