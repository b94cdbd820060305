#include "support/mapping.h"

#include <sys/mman.h>
#include <unistd.h>

#include <string>
#include <system_error>

namespace perseus {
namespace {

std::byte* map(int fd, size_t bytes, int flags) {
  void* data = MAP_FAILED;
  if (fd < 0 || ftruncate(fd, static_cast<off_t>(bytes)) == 0) {
    data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags | MAP_NORESERVE, fd, 0);
  }
  if (data == MAP_FAILED) {
    throw std::system_error(errno, std::generic_category(),
                            "mapping " + std::to_string(bytes) + " bytes of memory");
  }
  return static_cast<std::byte*>(data);
}

}  // namespace

Mapping::Mapping(size_t bytes)
    : data_(map(-1, bytes, MAP_PRIVATE | MAP_ANONYMOUS)), bytes_(bytes) {}

Mapping::Mapping(int memfd, size_t bytes) : data_(map(memfd, bytes, MAP_SHARED)), bytes_(bytes) {}

Mapping::~Mapping() { munmap(data_, bytes_); }

}  // namespace perseus
