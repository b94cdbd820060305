#pragma once

#include <deque>

#include "gpu/kernel_module.h"
#include "gpu/piece.h"

namespace perseus {

// Moves pieces between their tensors and a buffer, with one launch each way, on one stream.
//
// The GPU reads a piece's table, and writes its flags, only when it gets there. So these stay in a
// ring in pinned memory until the piece is retired, and the host can load many pieces ahead.
class Packer {
 public:
  // `room` is for the parts of all pieces that are loaded.
  Packer(Device& device, const KernelModule& module, size_t room = Piece::kMostParts);

  bool has_room_for(const Piece& piece) const;
  // `wire` is any that the piece will be packed to or unpacked from.
  void load(const Piece& piece, DType type, const Wire& wire, bool check_finite,
            cuda::Stream stream);

  // These are about the piece that was loaded last.
  kernels::Launch launch_for(std::byte* buffer, bool packs) const;
  void pack(std::byte* buffer, const Wire& wire, Scale scale, cuda::Stream stream);
  void unpack(std::byte* buffer, const Wire& wire, Scale scale, cuda::Stream stream);
  void unpack_part(size_t index, std::byte* buffer, const Wire& wire, Scale scale,
                   cuda::Stream stream);
  // Leaves the tensors as they are if the buffer has a value that is not finite.
  void unpack_if_finite(std::byte* buffer, const Wire& wire, Scale scale, cuda::Stream stream);

  // For the oldest piece, once the GPU is through with it. Returns false if it has overflowed, and
  // otherwise tells its segments what was not finite.
  bool retire(const Piece& piece);
  void retire_all() { starts_.clear(); }

 private:
  struct OnDevice {
    kernels::Run runs[Piece::kMostParts];
    kernels::U64 gate;
  };

  std::optional<size_t> start_for(size_t parts) const;
  std::byte* gate() const { return on_device_.get() + offsetof(OnDevice, gate); }

  Device& device_;
  const KernelModule& module_;
  size_t room_;
  Memory pinned_;
  Memory on_device_;

  // In pinned memory, by place in the ring. A piece's overflow is noted at its start.
  kernels::Run* runs_;
  unsigned char* in_not_finite_;
  unsigned char* out_not_finite_;
  unsigned char* overflowed_;
  std::deque<size_t> starts_;  // of the loaded pieces, oldest first

  DType type_ = DType::UInt8;
  bool checks_ = false;
  size_t count_ = 0;
  unsigned run_count_ = 0;
  unsigned tiles_ = 0;
  kernels::U64 scans_ = 0;
};

}  // namespace perseus
