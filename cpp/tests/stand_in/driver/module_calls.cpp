// The entry points for modules and kernels. The PTX is only read for its kernels' signatures.
#include <atomic>
#include <cstring>

#include "kernels/block_math.h"
#include "tests/stand_in/driver/calls.h"
#include "tests/stand_in/driver/kernels.h"

namespace stand_in {
namespace {

using perseus::kernels::Launch;
static_assert(sizeof(Launch) <= 4096, "older drivers and GPUs take no larger parameters");

constexpr unsigned long kMostThreads = 1024;

struct Module {
  int device;
  std::string ptx;
};

struct Function {
  CUmodule module;
  std::string name;
  Kernel kernel;
  unsigned long most_threads;
  std::atomic<uint64_t> launches{0};
};

auto& loaded_modules() { return the<Handles<CUmodule, Module>>(); }
auto& found_functions() { return the<Handles<CUfunction, Function>>(); }

// From ".entry name(" up to the body.
std::string signature_of(const std::string& name, const std::string& ptx) {
  const size_t begin = ptx.find(".entry " + name + "(");
  if (begin == std::string::npos) throw Refusal{CUDA_ERROR_NOT_FOUND, "the PTX has no " + name};
  return ptx.substr(begin, ptx.find('{', begin) - begin);
}

unsigned long number_after(const char* marker, const std::string& signature,
                           unsigned long otherwise) {
  const size_t found = signature.find(marker);
  if (found == std::string::npos) return otherwise;
  return std::strtoul(signature.c_str() + found + std::strlen(marker), nullptr, 10);
}

// What it reads and writes with a full tile. A kernel's name says which types it works on.
size_t bytes_of_block(const std::string& name) {
  using namespace perseus::kernels;
  const auto width_after = [&](size_t at) {
    return std::strtoul(name.c_str() + name.find('f', at) + 1, nullptr, 10) / 8;
  };
  if (name == "copy_bytes") return 2 * kByteTile;
  if (name.rfind("scan_", 0) == 0) return width_after(0) * kScanTile;
  if (name.rfind("encode_", 0) == 0 || name.rfind("decode_", 0) == 0) {
    return kThreads * perseus::block::kValues * (32 + std::stoul(name.substr(7))) / 8;
  }
  const size_t to = name.find("_to_");
  return (to == std::string::npos ? 2 * sizeof(U64) : width_after(0) + width_after(to)) * kTile;
}

}  // namespace

extern "C" {

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return driver_call(__func__, [&] {
    const int device = require_context();
    const char* ptx = static_cast<const char*>(image);
    require(ptx && std::strstr(ptx, ".version") && std::strstr(ptx, ".target"),
            CUDA_ERROR_INVALID_PTX, "the image is not PTX");
    synchronize_device(device);
    *module = loaded_modules().add(std::make_shared<Module>(Module{device, ptx}));
    return CUDA_SUCCESS;
  });
}

CUresult cuModuleUnload(CUmodule module) {
  return driver_call(__func__, [&] {
    const int device = loaded_modules().get(module, "module")->device;
    require_context_of(device);
    synchronize_device(device);
    loaded_modules().remove(module);
    return CUDA_SUCCESS;
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule handle, const char* name) {
  return driver_call(__func__, [&] {
    const auto module = loaded_modules().get(handle, "module");
    require_context_of(module->device);
    const std::string signature = signature_of(name, module->ptx);
    if (signature.find(".param") != signature.rfind(".param") ||
        number_after("[", signature, 0) != sizeof(Launch)) {
      throw Refusal{
          CUDA_ERROR_NOT_FOUND,
          text("the PTX of ", name, " does not take one parameter of ", sizeof(Launch), " bytes")};
    }
    const Kernel kernel = find_kernel(name);
    if (!kernel) throw Refusal{CUDA_ERROR_NOT_FOUND, text("kernels.cu has no ", name)};
    *function = found_functions().add(std::shared_ptr<Function>(
        new Function{handle, name, kernel, number_after(".maxntid", signature, kMostThreads)}));
    return CUDA_SUCCESS;
  });
}

CUresult cuLaunchKernel(CUfunction handle, unsigned blocks, unsigned grid_y, unsigned grid_z,
                        unsigned threads, unsigned block_y, unsigned block_z,
                        unsigned /*shared_bytes*/, CUstream stream_handle, void** parameters,
                        void** extra) {
  return driver_call(__func__, [&] {
    const auto function = found_functions().get(handle, "function");
    const int device = loaded_modules().get(function->module, "function's module")->device;
    require_context_of(device);
    const StreamPtr stream = find_stream_in_context(stream_handle);
    require(grid_y == 1 && grid_z == 1 && block_y == 1 && block_z == 1, CUDA_ERROR_INVALID_VALUE,
            "grids and blocks must have one dimension");
    if (blocks == 0 || blocks > INT32_MAX || threads == 0 || threads > function->most_threads) {
      throw Refusal{CUDA_ERROR_INVALID_VALUE, text(function->name, " cannot run ", blocks,
                                                   " blocks of ", threads, " threads")};
    }
    require(parameters && parameters[0] && !extra, CUDA_ERROR_INVALID_VALUE,
            "the argument must come through kernelParams");

    Launch argument;
    std::memcpy(&argument, parameters[0], sizeof argument);
    const uint64_t drawn = draw(device, blocks, function->launches++);
    const CUresult result =
        launch(stream, accessing_memory(device, blocks * bytes_of_block(function->name)), [=] {
          Accessor accessor(device, "kernel " + function->name);
          run_kernel(function->kernel, argument, blocks, threads, drawn, accessor);
        });
    if (result == CUDA_SUCCESS) count(device, Counter::kKernelLaunches);
    return result;
  });
}

}  // extern "C"
}  // namespace stand_in
