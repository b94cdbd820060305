#include "support/health.h"

#include <thread>

#include "support/stopwatch.h"

namespace perseus {
namespace {

constexpr Duration kDiagnosisTime = std::chrono::seconds(1);

}  // namespace

void Health::fail(Failure cause) {
  std::lock_guard lock(mutex_);
  if (failed()) return;
  cause_ = std::move(cause);
  failed_.store(true);
  control_.ring();
}

void Health::fail_here(const std::exception& error) {
  fail(Failure::of(Failure::kFailed, topology_, topology_.rank(),
                   std::string("failed: ") + error.what()));
}

void Health::await_diagnosis() const {
  for (Stopwatch waited; !failed() && waited.read() < kDiagnosisTime;) {
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
}

}  // namespace perseus
