#include "transport/mpi_library.h"

#include <dlfcn.h>

#include <stdexcept>

namespace perseus {

MpiLibrary::MpiLibrary(const std::string& user) {
  void* const handle = dlopen(user.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (!handle) throw std::invalid_argument(user + " is not a library that this process has loaded");
  // In the loader's own order, so these are the functions that the user calls, a profiler's too.
  const auto find = [&](const char* name, auto*& function) {
    void* address = dlsym(RTLD_DEFAULT, name);
    if (!address) address = dlsym(handle, name);
    if (!address) throw std::invalid_argument(user + " has no " + name);
    function = reinterpret_cast<std::remove_reference_t<decltype(function)>>(address);
  };
  find("MPI_Isend", isend);
  find("MPI_Irecv", irecv);
  find("MPI_Test", test);
  find("MPI_Iprobe", iprobe);
  find("MPI_Error_string", error_string);
}

std::string MpiLibrary::text_of(int error) const {
  char text[4096] = {};
  int length = 0;
  error_string(error, text, &length);
  return text;
}

}  // namespace perseus
