#pragma once

#include <gtest/gtest.h>

#include <future>
#include <string>
#include <vector>

#include "tests/harness/job.h"

// Short ways to ask an engine for something, and to see how it ended.
namespace perseus {

using Floats = std::vector<float>;

// In place.
Request sum_of(std::string name, Floats& values);
Request gradient_of(std::string name, Floats& values);

// Of one byte a rank; `on_allocate` runs on the lane, when all ranks have started.
Request allgather_calling(std::string name, std::function<void()> on_allocate);

Request in_set(const Team& team, Request request);

// Its fillers are in host memory.
Request joining();

// "done", "withdrawn", "in flight", or the error, after "mismatch: ", "shutdown: " or "broken: ".
std::string outcome(Engine& engine, const OperationPtr& operation, const WaitOptions& options = {});
std::string outcome(Engine& engine, Request request, const WaitOptions& options = {});

testing::AssertionResult starts_with(const std::string& text, const std::string& start);

// Every rank calls it, to show that the job is in step.
void expect_working_sum(const Job& job, int rank, Engine& engine, const std::string& name);

// Keeps all ranks of a one-lane job busy, so that what is submitted meanwhile forms one batch.
class Gate {
 public:
  explicit Gate(Job& job);
  void open() { opened_.set_value(); }

 private:
  std::promise<void> opened_;
};

}  // namespace perseus
