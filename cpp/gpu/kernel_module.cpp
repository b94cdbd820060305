#include "gpu/kernel_module.h"

#include "kernels/variants.h"

namespace perseus {
namespace {

std::string short_name(DType type) {
  constexpr const char* kNames[] = {"f16", "bf16", "f32", "f64"};
  return kNames[static_cast<size_t>(type)];
}

kernels::Number number_of(DType type) {
  using kernels::Number;
  switch (type) {
    case DType::Float16:
      return Number::Half;
    case DType::BFloat16:
      return Number::BFloat;
    case DType::Float32:
      return Number::Float;
    case DType::Float64:
      return Number::Double;
    case DType::Bool:
      return Number::Bool;
    case DType::Int8:
    case DType::Int16:
    case DType::Int32:
    case DType::Int64:
      return Number::Signed;
    default:
      return Number::Unsigned;
  }
}

size_t tiles_for(const kernels::Slices& wire, size_t summed) {
  return (wire.count / summed * wire.blocks_each + kernels::kThreads - 1) / kernels::kThreads;
}

}  // namespace

KernelModule::KernelModule(Device& device) : device_(device) {
  cuda::Module module;
  device.driver.load_module(&module, perseus_ptx);
  module_ =
      device.own(module, [](auto& calls, auto owned) { calls.unload_module.unchecked(owned); });
#define PERSEUS_LOAD(name) device.driver.get_function(&functions_[#name], module, #name);
  PERSEUS_KERNELS(PERSEUS_LOAD)
#undef PERSEUS_LOAD
}

void KernelModule::convert(kernels::Launch launch, unsigned tiles, DType type, const Wire& wire,
                           Scale scale, cuda::Stream stream) const {
  if (wire.is_verbatim()) return run("copy_bytes", launch, tiles, stream);
  if (is_float(type)) scale = simplified(scale);
  launch.factor = scale.factor;
  launch.divisor = scale.divisor;
  if (wire.encoding) {
    launch.encoding = *wire.encoding;
    launch.number = number_of(type);
    launch.width = size_of(type);
    return run("recode", launch, tiles, stream);
  }
  const auto [from, to] = launch.packs ? std::pair(type, wire.type) : std::pair(wire.type, type);
  run(short_name(from) + "_to_" + short_name(to), launch, tiles, stream);
}

void KernelModule::narrow(const std::byte* from, std::byte* to, size_t count, DType type,
                          double scale, cuda::Stream stream) const {
  kernels::Launch launch{};
  launch.only = {from, nullptr, 0, static_cast<kernels::U32>(count), 0, 0};
  launch.run_count = launch.packs = 1;
  launch.buffer = to;
  const size_t tiles = (count + kernels::kTile - 1) / kernels::kTile;
  convert(launch, tiles, DType::Float32, {type}, {scale}, stream);
}

void KernelModule::scan(kernels::Launch launch, size_t count, DType type,
                        cuda::Stream stream) const {
  launch.only.count = count;
  const size_t tiles = (count + kernels::kScanTile - 1) / kernels::kScanTile;
  run("scan_" + short_name(type), launch, tiles, stream);
}

void KernelModule::encode(kernels::Launch launch, int bits, cuda::Stream stream) const {
  run("encode_" + std::to_string(bits), launch, tiles_for(launch.wire, 1), stream);
}

void KernelModule::decode(kernels::Launch launch, int bits, cuda::Stream stream) const {
  run("decode_" + std::to_string(bits), launch, tiles_for(launch.wire, launch.wire.summed), stream);
}

void KernelModule::run(const std::string& name, kernels::Launch& launch, size_t tiles,
                       cuda::Stream stream) const {
  void* parameters[] = {&launch};
  device_.driver.launch(functions_.at(name), tiles, 1, 1, kernels::kThreads, 1, 1, 0, stream,
                        parameters, nullptr);
}

}  // namespace perseus
