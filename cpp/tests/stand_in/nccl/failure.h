// How NCCL's entry points fail.
#pragma once

#include <string>

#include "tests/stand_in/nccl/official.h"

namespace stand_in {

struct Failure {
  ncclResult_t result;
  std::string why;
  bool is_violation = false;
};

// A failure that is the caller's fault.
inline Failure misuse(ncclResult_t result, std::string why) {
  return {result, std::move(why), true};
}

inline void require_argument(bool condition, const char* otherwise) {
  if (!condition) throw misuse(ncclInvalidArgument, otherwise);
}

// Records the failure for ncclGetLastError, and as a violation if it is one.
ncclResult_t report(const char* who, const Failure& failure);

// Runs the body of an entry point.
template <typename Body>
ncclResult_t nccl_call(const char* name, Body body) {
  try {
    return body();
  } catch (const Failure& failure) {
    return report(name, failure);
  }
}

}  // namespace stand_in
