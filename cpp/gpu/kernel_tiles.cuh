#pragma once

// Which elements a block of threads works on.

namespace perseus {
namespace kernels {

struct Tile {
  const void* from;
  void* to;
  U32 count;
  U32 padded;  // elements to write; beyond `count` they are zero
  U32 run;
};

// The last run that `has_begun`.
template <typename HasBegun>
__device__ __forceinline__ U32 find_run(const Launch& launch, HasBegun has_begun) {
  U32 index = 0;
  for (U32 end = launch.run_count; end - index > 1;) {
    const U32 middle = (index + end) / 2;
    if (has_begun(launch.runs + middle)) {
      index = middle;
    } else {
      end = middle;
    }
  }
  return index;
}

__device__ __forceinline__ Run run_at(const Launch& launch, U32 index) {
  Run run = launch.only;
  if (launch.run_count > 1) run = load(launch.runs + index);
  return run;
}

// The widths are those of an element in the tensor and in the buffer.
__device__ __forceinline__ Tile find_tile(const Launch& launch, U32 tile_size, U32 tensor_width,
                                          U32 buffer_width) {
  const U32 index =
      find_run(launch, [](const Run* each) { return load(&each->first_tile) <= blockIdx.x; });
  const Run run = run_at(launch, index);
  const U64 first = U64{blockIdx.x - run.first_tile} * tile_size;
  const U32 count = run.count - first < tile_size ? run.count - first : tile_size;
  char* const packed = static_cast<char*>(launch.buffer) + (run.offset + first) * buffer_width;
  if (!launch.packs) {
    return {packed, static_cast<char*>(run.out) + first * tensor_width, count, count, index};
  }
  const U32 padded = (count + kRunAlignment - 1) / kRunAlignment * kRunAlignment;
  return {static_cast<const char*>(run.in) + first * tensor_width, packed, count, padded, index};
}

__device__ __forceinline__ void report(const Launch& launch, const Tile& tile, bool finite) {
  if (!finite && launch.not_finite) store<unsigned char>(launch.not_finite + tile.run, 1);
}

}  // namespace kernels
}  // namespace perseus
