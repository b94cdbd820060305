// For LD_PRELOAD: to Perseus's core, the kernel's pages seem to have $TEST_PAGE_BYTES.
//
// As on such a kernel, mappings begin and end at whole pages, and an offset or an address that is
// not at the start of one is refused. Refusals are printed too, since madvise's may go unnoticed.
// Other libraries see the real page, which the C library would not let them forget.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

long __sysconf(int name);

// 0 for another library.
static size_t page_of(void* caller) {
  Dl_info info;
  const int is_core = dladdr(caller, &info) && strstr(info.dli_fname, "perseus/_core.");
  return is_core ? strtoul(getenv("TEST_PAGE_BYTES"), NULL, 10) : 0;
}
#define CALLERS_PAGE page_of(__builtin_return_address(0))

static size_t whole(size_t bytes, size_t page) {
  return page ? (bytes + page - 1) / page * page : bytes;
}

static int is_refused(const char* call, uintptr_t start, size_t page) {
  if (!page || start % page == 0) return 0;
  fprintf(stderr, "large pages: refused %s\n", call);
  errno = EINVAL;
  return 1;
}

long sysconf(int name) {
  const size_t page = name == _SC_PAGESIZE ? CALLERS_PAGE : 0;
  return page ? (long)page : __sysconf(name);
}

void* mmap(void* at, size_t bytes, int access, int flags, int fd, off_t offset) {
  const size_t page = CALLERS_PAGE;
  if (is_refused("mmap", offset, page)) return MAP_FAILED;
  if (page) {
    const int reserving = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    bytes = whole(bytes, page);
    at = (void*)whole(syscall(SYS_mmap, NULL, bytes + page, PROT_NONE, reserving, -1, 0L), page);
    flags |= MAP_FIXED;
  }
  return (void*)syscall(SYS_mmap, at, bytes, access, flags, fd, offset);
}

void* mmap64(void*, size_t, int, int, int, off64_t) __attribute__((alias("mmap")));

int munmap(void* at, size_t bytes) {
  const size_t page = CALLERS_PAGE;
  if (is_refused("munmap", (uintptr_t)at, page)) return -1;
  return syscall(SYS_munmap, at, whole(bytes, page));
}

int madvise(void* at, size_t bytes, int advice) {
  const size_t page = CALLERS_PAGE;
  if (is_refused("madvise", (uintptr_t)at, page)) return -1;
  return syscall(SYS_madvise, at, whole(bytes, page), advice);
}
