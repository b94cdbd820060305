#include "tests/harness/requests.h"

#include "tests/harness/tensors.h"

namespace perseus {

Request sum_of(std::string name, Floats& values) {
  Request request;
  request.kind = Kind::Allreduce;
  request.name = std::move(name);
  request.type_name = "float32";
  request.type = DType::Float32;
  request.shape = {static_cast<int64_t>(values.size())};
  auto* const data = reinterpret_cast<std::byte*>(values.data());
  request.segments = {{data, data, values.size()}};
  return request;
}

Request gradient_of(std::string name, Floats& values) {
  Request request = sum_of(std::move(name), values);
  request.is_gradient = true;
  return request;
}

Request allgather_calling(std::string name, std::function<void()> on_allocate) {
  static constexpr std::byte kInput{1};
  Request request;
  request.kind = Kind::Allgather;
  request.name = std::move(name);
  request.shape = {1};
  request.row_bytes = 1;
  request.segments = {{&kInput}};
  request.allocate = [on_allocate, output = std::vector<std::byte>()](const auto& rows) mutable {
    on_allocate();
    output.resize(rows.size());
    return output.data();
  };
  return request;
}

Request in_set(const Team& team, Request request) {
  request.set = team.set;
  return request;
}

Request joining() {
  Request request;
  request.kind = Kind::Join;
  request.fillers = [](DType type, ReduceOp op, size_t count, bool) {
    const Pattern neutral{std::vector(Pattern::kPeriod, reference::neutral(type, op)), {}};
    const auto bytes = std::make_shared<reference::Bytes>(neutral.encode(type, count));
    return Filler{{bytes, bytes->data()}};
  };
  return request;
}

std::string outcome(Engine& engine, const OperationPtr& operation, const WaitOptions& options) {
  try {
    if (!engine.wait(operation, options)) return "in flight";
  } catch (const MismatchError& error) {
    return std::string("mismatch: ") + error.what();
  } catch (const ShutdownError& error) {
    return std::string("shutdown: ") + error.what();
  } catch (const JobError& error) {
    return std::string("broken: ") + error.what();
  }
  return operation->state() == Operation::State::Done ? "done" : "withdrawn";
}

std::string outcome(Engine& engine, Request request, const WaitOptions& options) {
  return outcome(engine, engine.submit(std::move(request), true), options);
}

testing::AssertionResult starts_with(const std::string& text, const std::string& start) {
  if (text.rfind(start, 0) == 0) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "'" << text << "' does not start with '" << start << "'";
}

void expect_working_sum(const Job& job, int rank, Engine& engine, const std::string& name) {
  Floats values(3, static_cast<float>(rank + 1));
  EXPECT_EQ(outcome(engine, gradient_of(name, values)), "done");
  EXPECT_EQ(values, Floats(3, static_cast<float>(job.size() * (job.size() + 1) / 2)));
}

Gate::Gate(Job& job) {
  const std::shared_future<void> opened = opened_.get_future();
  std::vector<std::future<void>> arrivals;
  for (int rank = 0; rank < job.size(); ++rank) {
    const auto arrived = std::make_shared<std::promise<void>>();
    arrivals.push_back(arrived->get_future());
    job[rank].submit(allgather_calling("gate", [arrived, opened] {
      arrived->set_value();
      opened.wait();
    }));
  }
  for (const auto& arrival : arrivals) arrival.wait();
}

}  // namespace perseus
