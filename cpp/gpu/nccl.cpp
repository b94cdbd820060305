#include "gpu/nccl.h"

namespace perseus::nccl {
namespace {

constexpr const char* kName = "libnccl.so.2";

std::optional<Library> open_nccl(const Search& search) {
  if (!search.chosen.empty()) {
    try {
      return Library(search.chosen);
    } catch (const GpuError& error) {
      throw GpuError(std::string("PERSEUS_NCCL_LIBRARY cannot be loaded: ") + error.what());
    }
  }
  auto paths = Library::is_loaded(kName) ? std::vector<std::string>() : search.paths;
  paths.push_back(kName);
  for (const std::string& path : paths) {
    try {
      return Library(path);
    } catch (const GpuError&) {
      // The next place may have it.
    }
  }
  return std::nullopt;
}

}  // namespace

Api::Api(const Library& library) {
  library.find("ncclGetVersion", get_version);
  get_version(&version);
  if (version < kOldestVersion) {
    throw GpuError(library.path() + " is " + in_words(version) + ", and Perseus needs " +
                   in_words(kOldestVersion) +
                   " or newer. Name one in PERSEUS_NCCL_LIBRARY, or set PERSEUS_GPU_TRANSPORT=cpu");
  }
#define PERSEUS_FIND(member, symbol, ...) library.find(#symbol, member);
  PERSEUS_NCCL_CALLS(PERSEUS_FIND)
#undef PERSEUS_FIND
}

void Api::throw_error(const std::string& during, int result) const {
  const char* const detail = get_last_error(nullptr);
  throw GpuError("NCCL error " + std::to_string(result) + " " + during + ": " +
                 get_error_string(result) + (detail && *detail ? std::string(": ") + detail : ""));
}

std::optional<Api> find(const Search& search) {
  const auto library = open_nccl(search);
  return library ? std::optional(Api(*library)) : std::nullopt;
}

std::string in_words(int version) {
  const int major = version < 10000 ? 1000 : 10000;  // the code had four digits up to 2.8
  return "NCCL " + std::to_string(version / major) + "." + std::to_string(version % major / 100) +
         "." + std::to_string(version % 100);
}

}  // namespace perseus::nccl
