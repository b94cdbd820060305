#pragma once

#include <cstdint>
#include <string>

namespace perseus {

// The MPI that the process has already loaded.
//
// Handles are ints in MPICH and its heirs, and pointers in Open MPI and the standard ABI. On the
// 64-bit little-endian machines that Perseus runs on, one word passes either, also by reference.
struct MpiLibrary {
  using Handle = uintptr_t;
  struct Status {
    uint64_t room[16];  // far more than any MPI takes
  };

  // Of a library that is linked to it, such as mpi4py's. Throws std::invalid_argument.
  explicit MpiLibrary(const std::string& user);

  std::string text_of(int error) const;

  int (*isend)(const void*, int count, Handle type, int to, int tag, Handle comm, Handle* request);
  int (*irecv)(void*, int count, Handle type, int from, int tag, Handle comm, Handle* request);
  int (*test)(Handle* request, int* is_done, Status*);
  int (*iprobe)(int from, int tag, Handle comm, int* is_there, Status*);
  int (*error_string)(int error, char* text, int* length);
};

}  // namespace perseus
