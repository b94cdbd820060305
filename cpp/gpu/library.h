#pragma once

#include <stdexcept>
#include <string>

namespace perseus {

// The CUDA driver or NCCL is missing, too old, or has reported a fault.
struct GpuError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A shared library that is loaded at run time, and never unloaded: it may have threads.
class Library {
 public:
  // Throws GpuError with the loader's reason.
  explicit Library(std::string path);

  static bool is_loaded(const char* name);

  const std::string& path() const { return path_; }

  template <typename Function>
  void find(const char* symbol, Function*& function) const {
    function = reinterpret_cast<Function*>(address_of(symbol));
  }

 private:
  void* address_of(const char* symbol) const;

  std::string path_;
  void* handle_;
};

}  // namespace perseus
