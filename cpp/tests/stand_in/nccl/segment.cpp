#include "tests/stand_in/nccl/segment.h"

#include <dirent.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <ctime>

#include "tests/stand_in/driver/ledger.h"
#include "tests/stand_in/nccl/failure.h"

namespace stand_in {
namespace {

constexpr char kSegmentPrefix[] = "nccl-stand-in-";
constexpr time_t kSecondsUntilAbandoned = 600;

// Each rank locks one byte of the file. The kernel drops the lock when the process dies, even if
// nobody reaps it, and whatever namespaces it is in.
struct flock lock_of(int rank) {
  struct flock lock = {};
  lock.l_type = F_WRLCK;
  lock.l_whence = SEEK_SET;
  lock.l_start = rank;
  lock.l_len = 1;
  return lock;
}

void check_system(bool succeeded, const char* call) {
  if (!succeeded) throw Failure{ncclSystemError, text(call, " failed with errno ", errno)};
}

}  // namespace

void Gong::strike() {
  ++strikes_;
  if (sleepers_ > 0) syscall(SYS_futex, &strikes_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

bool Gong::wait(uint32_t seen) {
  const timespec limit{0, 20'000'000};
  ++sleepers_;
  syscall(SYS_futex, &strikes_, FUTEX_WAIT, seen, &limit, nullptr, 0);
  --sleepers_;
  return strikes_ != seen;
}

Segment::Segment(uint64_t id, int size, int rank)
    : name_(text("/", kSegmentPrefix, std::hex, id)),
      size_(size),
      bytes_(sizeof(Commons) + size * (sizeof(Seat) + size * sizeof(Channel))) {
  try {
    file_ = shm_open(name_.c_str(), O_CREAT | O_RDWR | O_CLOEXEC, 0600);
    check_system(file_ >= 0, "shm_open");
    check_system(allocate_file(file_, bytes_) == 0, "fallocate");
    void* mapping = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, file_, 0);
    check_system(mapping != MAP_FAILED, "mmap");
    mapping_ = mapping;

    if (int agreed = 0; !commons().size.compare_exchange_strong(agreed, size) && agreed != size) {
      throw misuse(ncclInvalidUsage, text("one rank says there are ", agreed, ", another ", size));
    }
    if (seat(rank).taken.exchange(true)) {
      throw misuse(ncclInvalidUsage, text("rank ", rank, " came twice with one unique id"));
    }
    struct flock lock = lock_of(rank);
    check_system(fcntl(file_, F_OFD_SETLK, &lock) == 0, "fcntl");
    if (++commons().mapped == size) unlink();
  } catch (const Failure&) {
    unlink();
    close();
    throw;
  }
}

Segment::~Segment() { close(); }

void Segment::close() {
  if (mapping_) munmap(mapping_, bytes_);
  if (file_ >= 0) ::close(file_);
}

void Segment::unlink() const { shm_unlink(name_.c_str()); }

bool Segment::has_died(int rank) const {
  struct flock lock = lock_of(rank);
  return fcntl(file_, F_OFD_GETLK, &lock) == 0 && lock.l_type == F_UNLCK && !seat(rank).left;
}

int allocate_file(int file, size_t bytes) {
  while (fallocate(file, 0, 0, bytes) != 0) {
    if (errno != EINTR) return errno;
  }
  return 0;
}

void remove_abandoned_segments() {
  DIR* folder = opendir("/dev/shm");
  if (!folder) return;
  while (const dirent* entry = readdir(folder)) {
    struct stat status;
    if (std::strncmp(entry->d_name, kSegmentPrefix, std::strlen(kSegmentPrefix)) == 0 &&
        fstatat(dirfd(folder), entry->d_name, &status, 0) == 0 &&
        std::time(nullptr) - status.st_mtime > kSecondsUntilAbandoned) {
      unlinkat(dirfd(folder), entry->d_name, 0);
    }
  }
  closedir(folder);
}

}  // namespace stand_in
