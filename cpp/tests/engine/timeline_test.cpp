#include <sys/mman.h>
#include <unistd.h>

#include "tests/harness/requests.h"

namespace perseus {
namespace {

size_t occurrences(const std::string& text, const std::string& part) {
  size_t count = 0;
  for (size_t at = 0; (at = text.find(part, at)) != std::string::npos; ++at) ++count;
  return count;
}

TEST(Timeline, StartsAndStopsWhileOperationsRun) {
  Job job({"", {0, 1}, 2});
  std::atomic<int> steps = 0;
  auto switcher = std::async(std::launch::async, [&] {
    for (int round = 0; round < 10; ++round) {
      const int fd = memfd_create("timeline", 0);
      job[0].timeline().start({fd, "{}", false, true});
      for (const int first = steps; steps < first + 2;) std::this_thread::yield();
      job[0].timeline().stop();
      std::string text(lseek(fd, 0, SEEK_END), '\0');
      EXPECT_EQ(pread(fd, text.data(), text.size(), 0), static_cast<ssize_t>(text.size()));
      close(fd);

      // One event a line, with nothing left over from the timeline before.
      SCOPED_TRACE(text);
      EXPECT_TRUE(starts_with(text, R"([{"name":"process_name")"));
      EXPECT_EQ(text.find("}\n]\n"), text.size() - 4);
      EXPECT_EQ(occurrences(text, "},\n{"), occurrences(text, "\n") - 2);
      EXPECT_EQ(occurrences(text, R"("ph":"b")"), occurrences(text, R"("ph":"e")"));
      for (const char* part : {R"("NEGOTIATE_ALLREDUCE")", R"("ALLREDUCE")", "CYCLE_START",
                               R"("agreement"})", R"(["allreduce.a \u0022b\u0022"])"}) {
        EXPECT_GT(occurrences(text, part), 0u) << part;
      }
    }
  });
  job.on_each_rank([&](int rank, Engine& engine) {
    for (Floats stop{0}; stop[0] == 0; steps += rank == 0) {
      stop[0] = switcher.wait_for(Duration::zero()) == std::future_status::ready;
      ASSERT_EQ(outcome(engine, sum_of("a \"b\"", stop)), "done");
    }
  });
}

}  // namespace
}  // namespace perseus
