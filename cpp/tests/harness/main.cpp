#include <gtest/gtest.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <string>

namespace {

constexpr unsigned kSecondsForEachTest = 45;

// A deadlock ends the run and names its test.
class Deadline : public testing::EmptyTestEventListener {
  void OnTestStart(const testing::TestInfo& test) override {
    message_ = std::string(test.test_suite_name()) + "." + test.name() + " missed its deadline\n";
    std::signal(SIGALRM, expire);
    alarm(kSecondsForEachTest);
  }
  void OnTestEnd(const testing::TestInfo&) override { alarm(0); }

  static void expire(int) {
    [[maybe_unused]] const auto written = write(STDERR_FILENO, message_.data(), message_.size());
    std::abort();
  }

  static inline std::string message_;
};

}  // namespace

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  testing::UnitTest::GetInstance()->listeners().Append(new Deadline);
  return RUN_ALL_TESTS();
}
