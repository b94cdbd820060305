#include "tests/stand_in/nccl/charges.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>

#include "tests/stand_in/driver/memory.h"
#include "tests/stand_in/nccl/failure.h"
#include "tests/stand_in/nccl/segment.h"

namespace stand_in {
namespace {

constexpr long kMiB = 1 << 20;
constexpr long kProxyBytes = 326 * kMiB / 10;
constexpr long kBytesOfEagerInit = 640 * kMiB;
// Estimates. A lazy communicator connects only the algorithms that it uses, so it takes less.
constexpr long kBytesOfLazyInit = 128 * kMiB;
constexpr long kBytesOfFirstCollective = 384 * kMiB;

bool connects_at_init() {
  const char* value = std::getenv("NCCL_RUNTIME_CONNECT");
  return value && std::strcmp(value, "0") == 0;
}

int allocate_in_shm(long bytes) {
  char name[] = "/dev/shm/nccl-stand-in-XXXXXX";
  const int file = mkostemp(name, O_CLOEXEC);
  if (file >= 0) unlink(name);
  const int error = file < 0 ? errno : allocate_file(file, bytes);
  if (!error) return file;
  if (file >= 0) close(file);
  throw Failure{ncclSystemError, text("Error while creating shared memory segment ", name,
                                      " (size ", bytes, "), errno ", error)};
}

}  // namespace

Charges::SharedFile::SharedFile(int device)
    : file_(allocate_in_shm(kProxyBytes)), counted_(device, Counter::kShmBytes, kProxyBytes) {}

Charges::SharedFile::~SharedFile() { close(file_); }

Charges::Charges(int device, bool crosses_hosts)
    : device_(device), connects_at_init_(connects_at_init()) {
  take_device_memory(connects_at_init_ ? kBytesOfEagerInit : kBytesOfLazyInit);
  if (crosses_hosts || connects_at_init_) proxy_.emplace(device);
  cold_.emplace(device, Counter::kColdCommunicators);
}

void Charges::warm_up() {
  if (cold_ && !connects_at_init_) take_device_memory(kBytesOfFirstCollective);
  cold_.reset();
}

void Charges::take_device_memory(long bytes) {
  if (free_bytes(device_) < static_cast<size_t>(bytes)) {
    throw Failure{ncclUnhandledCudaError, "Cuda failure 2 'out of memory'"};
  }
  device_memory_.emplace_back(device_, Counter::kCommunicatorBytes, bytes);
}

}  // namespace stand_in
