#pragma once

#include <stdexcept>

#include "support/failure.h"

namespace perseus {

// The job is over: a rank is gone or a transport broke. Every later operation fails too.
struct JobError : std::runtime_error {
  explicit JobError(Failure cause) : runtime_error(cause.text), failure(std::move(cause)) {}

  Failure failure;
};

// A JobError whose cause is an orderly shutdown of some rank.
struct ShutdownError : JobError {
  using JobError::JobError;
};

// The ranks asked for different things. No tensor was touched and the job goes on.
struct MismatchError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace perseus
