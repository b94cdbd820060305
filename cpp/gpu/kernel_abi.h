#pragma once

// What the host passes to the GPU kernels. NVRTC compiles this file too, so it includes nothing.

#define PERSEUS_KERNELS(X) \
  X(copy_bytes)            \
  X(f16_to_f16)            \
  X(f16_to_f32)            \
  X(bf16_to_bf16)          \
  X(bf16_to_f32)           \
  X(f32_to_f16)            \
  X(f32_to_bf16)           \
  X(f32_to_f32)            \
  X(f64_to_f64)            \
  X(recode)                \
  X(scan_f16)              \
  X(scan_bf16)             \
  X(encode_16)             \
  X(encode_8)              \
  X(encode_4)              \
  X(decode_16)             \
  X(decode_8)              \
  X(decode_4)

namespace perseus {
namespace kernels {

using U32 = unsigned;
using U64 = unsigned long long;

// A block of threads handles one tile.
constexpr U32 kThreads = 256;
constexpr U32 kTile = 4096;        // elements
constexpr U32 kByteTile = 16384;   // for copy_bytes
constexpr U32 kScanTile = 16384;   // for the scans
constexpr U32 kRunAlignment = 32;  // elements; a block of a block format

// Part of a tensor, and its place in the buffer. Packing fills it up to kRunAlignment with zeros.
struct alignas(16) Run {
  const void* in;
  void* out;
  U64 offset;
  U32 count;
  U32 first_tile;
  U64 noise;
};

// How `recode` has NCCL compute what it has no type or operation for.
enum class Encoding : U32 {
  Wide,    // an integer or bool in 64 bits
  Halves,  // a 64-bit integer as two, of 32 bits each, whose sums cannot overflow
  MinKey,  // a float as an integer of the same order, with NaN below all others
  MaxKey,  // the same, with NaN above all others
};

enum class Number : U32 { Half, BFloat, Float, Double, Bool, Signed, Unsigned };

// Part of the buffer in a block format, cut into slices. A slice has the values of all its blocks,
// and then their scales in 16 bits each, so that threads find both aligned.
struct Slices {
  void* data;
  U64 first;  // element of the buffer
  U32 count;
  U32 blocks_each;
  U32 bytes_each;
  U32 turn;    // for encoding; see block::in_turn()
  U32 summed;  // for decoding: 1, or all slices into one
};

struct Launch {
  Run only;         // the table, if it has one run
  const Run* runs;  // else the table, in device memory
  U32 run_count;
  U32 packs;  // from the runs' inputs to the buffer, or else from the buffer to their outputs
  void* buffer;
  double factor;
  double divisor;

  // Null, or a flag for each run, which is set if its tensor has a value that is not finite.
  unsigned char* not_finite;

  // Null, or a word that a scan sets to `turn` if the buffer is not finite. Unpacking then only
  // sets `overflowed`, and leaves the tensors as they are.
  U64* gate;
  U64 turn;
  unsigned char* overflowed;

  // The tensors' type, for `recode`.
  Encoding encoding;
  Number number;
  U32 width;

  Slices wire;
};

}  // namespace kernels
}  // namespace perseus
