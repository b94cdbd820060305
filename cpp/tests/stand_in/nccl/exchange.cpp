// How a collective runs. Each rank first compares its announcement with its peers'. The data then
// moves in steps: every rank posts a chunk of its send buffer, waits for the others' chunks, and
// takes what it needs. Reductions go in the order of the ranks, so all get the same bits.
#include <algorithm>
#include <cstring>

#include "tests/stand_in/driver/memory.h"
#include "tests/stand_in/nccl/collective.h"

namespace stand_in {
namespace {

using Progress = std::atomic<uint64_t> Seat::*;

bool all_reached(const Communicator& communicator, Progress progress, uint64_t goal) {
  for (int rank = 0; rank < communicator.size; ++rank) {
    if (communicator.segment.seat(rank).*progress < goal) return false;
  }
  return true;
}

// Returns false if the communicator is aborted first.
bool await_peers(Communicator& communicator, Progress progress, uint64_t goal) {
  Gong& gong = communicator.segment.commons().progress;
  for (uint32_t seen = gong.strikes(); !communicator.aborted; seen = gong.strikes()) {
    if (all_reached(communicator, progress, goal)) return true;
    if (gong.wait(seen) || !option(communicator.device, Option::kReportDeadPeers)) continue;
    for (int peer = 0; peer < communicator.size; ++peer) {
      if (peer != communicator.rank && communicator.segment.has_died(peer) &&
          communicator.segment.seat(peer).*progress < goal) {
        throw Failure{ncclRemoteError, text("the process of rank ", peer, " has died")};
      }
    }
  }
  return false;
}

bool alike(const Signature& a, const Signature& b) {
  return a.kind == b.kind && a.count == b.count && a.type == b.type && a.op == b.op &&
         a.root == b.root;
}

// No peer can announce its next collective before this rank has taken a step of this one.
void compare_announcements(const Communicator& communicator, uint64_t number) {
  const Announcement& ours = communicator.own_seat().announcement;
  for (int peer = 0; peer < communicator.size; ++peer) {
    const Announcement& theirs = communicator.segment.seat(peer).announcement;
    require_same_order(ours, theirs, communicator.rank, peer);
    if (!alike(ours.signature, theirs.signature)) {
      throw misuse(ncclInvalidUsage,
                   text("collective ", number, " is ", describe(ours.signature), " on rank ",
                        communicator.rank, " but ", describe(theirs.signature), " on rank ", peer));
    }
  }
}

// The chunks of a step hold the bytes from `begin` to `end` of the send buffers.
void take_chunks(const Collective& collective, uint64_t step, size_t begin, size_t end, char* out) {
  const Communicator& communicator = *collective.communicator;
  const Signature& signature = collective.signature;
  const auto chunk = [&](int rank) { return communicator.segment.seat(rank).chunks[step % 2]; };
  const size_t block = collective.block_bytes();

  if (signature.kind == Kind::kBroadcast) {
    std::memcpy(out + begin, chunk(signature.root), end - begin);
  } else if (signature.kind == Kind::kAllGather) {
    for (int rank = 0; rank < communicator.size; ++rank) {
      std::memcpy(out + rank * block + begin, chunk(rank), end - begin);
    }
  } else {
    const size_t ours = signature.kind == Kind::kReduceScatter ? communicator.rank * block : 0;
    const size_t from = std::max(begin, ours), to = std::min(end, ours + block);
    if (from >= to) return;
    char* total = out + (from - ours);
    std::memcpy(total, chunk(0) + (from - begin), to - from);
    for (int rank = 1; rank < communicator.size; ++rank) {
      reduce_into(total, chunk(rank) + (from - begin), to - from, signature.type, signature.op);
    }
  }
}

// Returns false if the communicator is aborted before all ranks have taken it.
bool take_step(Communicator& communicator) {
  const uint64_t step = ++communicator.own_seat().steps;
  if (all_reached(communicator, &Seat::steps, step)) {
    communicator.segment.commons().progress.strike();
  }
  return await_peers(communicator, &Seat::steps, step);
}

void move_data(const Collective& collective) {
  Communicator& communicator = *collective.communicator;
  Seat& seat = communicator.own_seat();
  const size_t bytes = collective.send_bytes();
  Accessor accessor(communicator.device, name_of(collective.signature.kind));
  const char* in = accessor.find(collective.send, collective.sends() ? bytes : 0, "reads");
  char* out = accessor.find(collective.receive,
                            collective.receives() ? collective.receive_bytes() : 0, "writes");

  size_t begin = 0;
  do {
    const size_t end = std::min(bytes, begin + kChunkBytes);
    const uint64_t step = seat.steps + 1;
    if (in) {
      std::memcpy(seat.chunks[step % 2], in + begin, end - begin);
      if (collective.signature.op == ncclAvg) {
        scale_for_average(seat.chunks[step % 2], end - begin, collective.signature.type,
                          communicator.size);
      }
    } else if (collective.sends()) {
      std::memset(seat.chunks[step % 2], kPoison, end - begin);
    }
    if (!take_step(communicator)) return;
    if (out) take_chunks(collective, step, begin, end, out);
    begin = end;
  } while (begin < bytes);
}

// What a ring sends over each link, by which nccl-tests defines the bus bandwidth.
double bytes_on_link(const Collective& collective) {
  const long pretended = option(collective.communicator->device, Option::kPretendedSize);
  const double ranks = pretended ? pretended : collective.communicator->size;
  const double bytes = std::max(collective.send_bytes(), collective.receive_bytes());
  const Kind kind = collective.signature.kind;
  if (kind == Kind::kBroadcast || kind == Kind::kReduce) return bytes;
  return bytes * (kind == Kind::kAllReduce ? 2 : 1) * (ranks - 1) / ranks;
}

// It starts once the last rank has come. Rank 0 alone books the link, so that all get one end.
Time agree_on_end(const Collective& collective, Time start) {
  Communicator& communicator = *collective.communicator;
  std::atomic<Time>& end = communicator.segment.commons().ends_at;
  communicator.own_seat().starts_at = start;
  if (!take_step(communicator)) return now();
  if (communicator.rank == 0) {
    for (int rank = 1; rank < communicator.size; ++rank) {
      start = std::max<Time>(start, communicator.segment.seat(rank).starts_at);
    }
    end = using_link(communicator.device, bytes_on_link(collective))(start);
  }
  return take_step(communicator) ? end.load() : now();
}

void demand_of_peers(Commons& commons, uint64_t number) {
  uint64_t seen = commons.demanded;
  while (seen < number && !commons.demanded.compare_exchange_weak(seen, number)) continue;
  if (seen < number) commons.demand.strike();
}

}  // namespace

std::string describe(const Signature& signature) {
  return text(name_of(signature.kind), "(count ", signature.count, ", type ", signature.type,
              ", op ", signature.op, ", root ", signature.root, ")");
}

void require_same_order(const Announcement& ours, const Announcement& theirs, int rank, int peer) {
  for (size_t i = 0; i < ours.sibling_count; ++i) {
    for (size_t j = 0; j < theirs.sibling_count; ++j) {
      const auto &a = ours.siblings[i], &b = theirs.siblings[j];
      if (a.id != b.id || a.launched == b.launched) continue;
      throw misuse(ncclInvalidUsage,
                   text("the launch order of communicators differs between ranks ", rank, " and ",
                        peer, ", at ", describe(ours.signature)));
    }
  }
}

void run_collective(const Collective& collective, const Communicator::Launched& launched,
                    Time* start) {
  const uint64_t number = launched.number;
  Communicator& communicator = *collective.communicator;
  if (communicator.aborted) return;
  try {
    demand_of_peers(communicator.segment.commons(), number);
    demand_transfers(communicator, launched.transfers);
    if (collective.fault == Fault::kFail) throw Failure{ncclRemoteError, "an injected failure"};
    if (collective.fault == Fault::kHang) return communicator.wait_for_abort();
    if (!launched.transfers.empty()) return run_transfers(communicator, launched.transfers, number);
    if (!await_peers(communicator, &Seat::announced, number)) return;
    compare_announcements(communicator, number);
    if (!start) return move_data(collective);
    *start = agree_on_end(collective, *start);
  } catch (const Failure& failure) {
    communicator.fail(failure);
    communicator.wait_for_abort();
  }
}

}  // namespace stand_in
