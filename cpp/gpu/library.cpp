#include "gpu/library.h"

#include <dlfcn.h>

namespace perseus {

Library::Library(std::string path)
    : path_(std::move(path)), handle_(dlopen(path_.c_str(), RTLD_NOW | RTLD_LOCAL)) {
  if (!handle_) throw GpuError(dlerror());
}

bool Library::is_loaded(const char* name) { return dlopen(name, RTLD_NOW | RTLD_NOLOAD); }

void* Library::address_of(const char* symbol) const {
  void* const address = dlsym(handle_, symbol);
  if (!address) throw GpuError(path_ + " has no " + symbol);
  return address;
}

}  // namespace perseus
