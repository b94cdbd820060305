#include "gpu/packer.h"

namespace perseus {

Packer::Packer(Device& device, const KernelModule& module, size_t room)
    : device_(device),
      module_(module),
      room_(room),
      pinned_(device.allocate_pinned(room * (sizeof(kernels::Run) + 3))),
      on_device_(device.allocate(sizeof(OnDevice))),
      runs_(reinterpret_cast<kernels::Run*>(pinned_.get())),
      in_not_finite_(reinterpret_cast<unsigned char*>(runs_ + room)),
      out_not_finite_(in_not_finite_ + room),
      overflowed_(out_not_finite_ + room) {}

// A table does not wrap around the end of the ring.
std::optional<size_t> Packer::start_for(size_t parts) const {
  if (starts_.empty()) return 0;
  const size_t oldest = starts_.front();
  const size_t next = starts_.back() + run_count_;
  if (next + parts <= (next > oldest ? room_ : oldest)) return next;
  return next > oldest && parts <= oldest ? std::optional<size_t>(0) : std::nullopt;
}

bool Packer::has_room_for(const Piece& piece) const {
  return start_for(piece.parts.size()).has_value();
}

void Packer::load(const Piece& piece, DType type, const Wire& wire, bool check_finite,
                  cuda::Stream stream) {
  const size_t start = starts_.emplace_back(start_for(piece.parts.size()).value());
  type_ = type;
  checks_ = check_finite && is_float(type);
  count_ = piece.count;
  run_count_ = tiles_ = 0;
  const size_t width = size_of(type);
  const size_t unit = wire.is_verbatim() ? width : 1;
  const size_t tile = wire.is_verbatim() ? kernels::kByteTile : kernels::kTile;
  for (const Piece::Part& part : piece.parts) {
    // A broadcast has only outputs, and the blocks that a rank scatters have only inputs.
    std::byte* const out = part.segment->out ? part.segment->out + part.first * width : nullptr;
    const std::byte* const in = part.segment->in ? part.segment->in + part.first * width : out;
    const auto count = static_cast<kernels::U32>(part.count * unit);
    const size_t at = start + run_count_++;
    in_not_finite_[at] = out_not_finite_[at] = 0;
    runs_[at] = {in, out, part.offset * unit, count, tiles_, part.segment->noise_at(part.first)};
    tiles_ += (count + tile - 1) / tile;
  }
  overflowed_[start] = 0;
  if (run_count_ == 1) return;
  device_.driver.upload(cuda::address_of(on_device_.get()), runs_ + start,
                        run_count_ * sizeof(kernels::Run), stream);
}

kernels::Launch Packer::launch_for(std::byte* buffer, bool packs) const {
  kernels::Launch launch{};
  launch.only = runs_[starts_.back()];
  launch.runs = reinterpret_cast<const kernels::Run*>(on_device_.get());
  launch.run_count = run_count_;
  launch.packs = packs;
  launch.buffer = buffer;
  if (checks_) launch.not_finite = (packs ? in_not_finite_ : out_not_finite_) + starts_.back();
  return launch;
}

void Packer::pack(std::byte* buffer, const Wire& wire, Scale scale, cuda::Stream stream) {
  module_.convert(launch_for(buffer, true), tiles_, type_, wire, scale, stream);
}

void Packer::unpack(std::byte* buffer, const Wire& wire, Scale scale, cuda::Stream stream) {
  module_.convert(launch_for(buffer, false), tiles_, type_, wire, scale, stream);
}

void Packer::unpack_part(size_t index, std::byte* buffer, const Wire& wire, Scale scale,
                         cuda::Stream stream) {
  kernels::Launch launch = launch_for(buffer, false);
  const kernels::Run* const runs = runs_ + starts_.back();
  launch.only = runs[index];
  launch.run_count = 1;
  const unsigned end = index + 1 < run_count_ ? runs[index + 1].first_tile : tiles_;
  const unsigned tiles = end - std::exchange(launch.only.first_tile, 0);
  module_.convert(launch, tiles, type_, wire, scale, stream);
}

// Each scan has a number of its own, so the gate has to be cleared only once.
void Packer::unpack_if_finite(std::byte* buffer, const Wire& wire, Scale scale,
                              cuda::Stream stream) {
  if (scans_ == 0) device_.driver.fill(cuda::address_of(gate()), 0, sizeof scans_, stream);
  kernels::Launch launch = launch_for(buffer, false);
  launch.gate = reinterpret_cast<kernels::U64*>(gate());
  launch.turn = ++scans_;
  launch.overflowed = overflowed_ + starts_.back();
  module_.scan(launch, count_, wire.type, stream);
  module_.convert(launch, tiles_, type_, wire, scale, stream);
}

bool Packer::retire(const Piece& piece) {
  const size_t start = starts_.front();
  starts_.pop_front();
  if (overflowed_[start]) return false;
  for (size_t i = 0; i < piece.parts.size(); ++i) {
    piece.parts[i].segment->in_is_finite &= !in_not_finite_[start + i];
    piece.parts[i].segment->out_is_finite &= !out_not_finite_[start + i];
  }
  return true;
}

}  // namespace perseus
