#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "support/meter.h"
#include "tests/harness/requests.h"

namespace perseus {
namespace {

size_t occurrences(const std::string& text, const std::string& part) {
  size_t count = 0;
  for (size_t at = 0; (at = text.find(part, at)) != std::string::npos; ++at) ++count;
  return count;
}

std::string contents_of(int fd) {
  std::string text(lseek(fd, 0, SEEK_END), '\0');
  EXPECT_EQ(pread(fd, text.data(), text.size(), 0), static_cast<ssize_t>(text.size()));
  return text;
}

// Until there are so many lines.
std::string ask_for_status(const std::string& name, size_t lines) {
  const Descriptor link = Descriptor::adopt(socket(AF_UNIX, SOCK_STREAM, 0));
  sockaddr_un address{AF_UNIX, {}};
  const size_t length = offsetof(sockaddr_un, sun_path) + 1 + name.copy(address.sun_path + 1, 99);
  const timeval patience{30, 0};
  setsockopt(link.get(), SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
  EXPECT_EQ(connect(link.get(), reinterpret_cast<sockaddr*>(&address), length), 0);
  EXPECT_EQ(write(link.get(), "1", 1), 1);
  std::string text;
  char bytes[4096];
  while (lines > 0) {
    const ssize_t count = read(link.get(), bytes, sizeof bytes);
    if (count <= 0) break;
    text.append(bytes, count);
    lines -= std::count(bytes, bytes + count, '\n');
  }
  return text;
}

TEST(Status, AllRanksAnswerThroughAnyWhileOperationsRun) {
  Plan plan{"", {0, 1, 0, 1, 2}, 2};
  plan.tcp_sockets = 64;
  plan.status_socket = "perseus-test-" + std::to_string(getpid()) + "-";
  Job job(plan);
  std::vector<std::future<void>> askers;
  for (int rank = 0; rank < job.size(); ++rank) {
    askers.push_back(std::async(std::launch::async, [&, rank] {
      for (int round = 0; round < 3; ++round) {
        const std::string text = ask_for_status(plan.status_socket + std::to_string(rank), 6);
        for (int each = 0; each < job.size(); ++each) {
          EXPECT_EQ(occurrences(text, "\n{\"rank\":" + std::to_string(each) + ","), 1u);
        }
        EXPECT_EQ(occurrences(text, '[' + ('"' + std::string(Plan::kFrameBytes, 'f')) + '"'), 5u);
      }
    }));
  }
  job.on_each_rank([&](int rank, Engine& engine) {
    for (Floats done{0}; done[0] < job.size();) {
      done[0] = askers[rank].wait_for(Duration::zero()) == std::future_status::ready;
      ASSERT_EQ(outcome(engine, sum_of("done", done)), "done");
    }
  });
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
      const std::string text = contents_of(fd);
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

TEST(Timeline, HasAllRanksEventsWhicheverRankEndsIt) {
  for (int ender = 0; ender < 4; ++ender) {
    Job job({"", {0, 1, 0, 1}, 2});
    for (const bool shuts_down : {false, false, true}) {
      const Descriptor file = Descriptor::adopt(memfd_create("timeline", 0));
      for (int rank = 0; rank < job.size(); ++rank) {
        job[rank].timeline().start({file.get(), "{}", true, false});
      }
      job.on_each_rank([&](int, Engine& engine) {
        Floats value{1};
        for (int i = 0; i < 3; ++i) ASSERT_EQ(outcome(engine, sum_of("x", value)), "done");
      });
      shuts_down ? job[ender].shutdown() : job[ender].timeline().stop();
      const std::string text = contents_of(file.get());
      for (int rank = 0; rank < job.size(); ++rank) {
        const std::string span = R"("ALLREDUCE","ph":"X","pid":)" + std::to_string(rank + 1);
        EXPECT_EQ(occurrences(text, span), 3u) << text;
        job[rank].timeline().stop();
      }
    }
  }
}

TEST(Meter, BlockedTimeIsExposedOnlyDuringATransfer) {
  constexpr auto kPause = std::chrono::milliseconds(5);
  const auto nothing = [] { return Meter::Wait::Subject{"x", ""}; };
  const auto growth = [&] {
    const Meter::Times before = meter().times();
    std::this_thread::sleep_for(kPause);
    const Meter::Times after = meter().times();
    const auto has_grown = [&](Duration Meter::Times::* part) {
      EXPECT_TRUE(after.*part == before.*part || after.*part >= before.*part + kPause);
      return after.*part > before.*part;
    };
    return std::tuple(has_grown(&Meter::Times::waited), has_grown(&Meter::Times::exposed),
                      has_grown(&Meter::Times::communicating));
  };
  const Meter::Wait passive(nothing, true);
  EXPECT_EQ(growth(), std::tuple(false, false, false));
  std::optional<Meter::Wait> wait(std::in_place, nothing, false);
  EXPECT_EQ(growth(), std::tuple(true, false, false));
  EXPECT_FALSE(meter().waiting().value().is_passive);
  const Meter::Transfer transfer;
  EXPECT_EQ(growth(), std::tuple(false, true, true));
  wait.reset();
  EXPECT_EQ(growth(), std::tuple(false, false, true));
}

}  // namespace
}  // namespace perseus
