#include "support/timeline.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <utility>

#include "support/threads.h"

namespace perseus {
namespace {

constexpr std::string_view kEnding = "\n]\n";
constexpr const char* kNegotiationTrack = "agreement";

std::string in_json(const std::string& text) {
  std::string json = "\"";
  for (const char each : text) {
    char escaped[8] = {each};
    if (each == '"' || each == '\\' || static_cast<unsigned char>(each) < ' ') {
      std::snprintf(escaped, sizeof escaped, "\\u%04x", each);
    }
    json += escaped;
  }
  return json + '"';
}

bool write_all(int fd, std::string_view text, off_t at) {
  while (!text.empty()) {
    const ssize_t count = pwrite(fd, text.data(), text.size(), at);
    if (count <= 0) return false;
    text.remove_prefix(count);
    at += count;
  }
  return true;
}

}  // namespace

void Timeline::start(int fd, const std::string& title, bool marks_cycles) {
  std::lock_guard one_at_a_time(switch_mutex_);
  if (writer_.joinable()) throw std::invalid_argument("a timeline is being written already");
  file_ = Descriptor::duplicate(fd);
  std::lock_guard lock(mutex_);
  marks_cycles_ = marks_cycles;
  started_ = Clock::now();
  track_numbers_.clear();
  const auto epoch = std::chrono::system_clock::now().time_since_epoch();
  unwritten_ = R"([{"name":"process_name","ph":"M","pid":1,"args":{"name":)" + in_json(title) +
               R"(,"start_time_since_epoch_in_micros":)" +
               std::to_string(epoch / std::chrono::microseconds(1)) + "}}";
  is_on_.store(true);
  writer_ = start_thread("perseus-trace", [this] { write_until_stopped(); });
}

void Timeline::stop() {
  std::lock_guard one_at_a_time(switch_mutex_);
  if (!writer_.joinable()) return;
  {
    std::lock_guard lock(mutex_);
    is_on_.store(false);
  }
  stopped_.notify_all();
  writer_.join();
  file_ = {};
}

// Each write goes over the ending of the one before it.
void Timeline::write_until_stopped() {
  off_t end = 0;
  for (bool is_last = false; !is_last;) {
    std::unique_lock lock(mutex_);
    is_last = stopped_.wait_for(lock, kWatchInterval, [this] { return !is_on(); });
    std::string text = std::exchange(unwritten_, {});
    lock.unlock();
    if (text.empty()) continue;
    if (!write_all(file_.get(), text.append(kEnding), end)) {
      std::fprintf(stderr, "perseus: the timeline ends here: %s\n", std::strerror(errno));
      is_on_.store(false);
      if (ftruncate(file_.get(), end) == 0) write_all(file_.get(), kEnding, end);
      return;
    }
    end += static_cast<off_t>(text.size() - kEnding.size());
  }
}

void Timeline::span(const std::string& track, const std::string& name, Clock::time_point since,
                    const std::vector<std::string>& tensors) {
  const auto now = Clock::now();
  std::string list;
  for (const std::string& tensor : tensors) list += (list.empty() ? "" : ",") + in_json(tensor);
  std::lock_guard lock(mutex_);
  since = std::max(since, started_);
  add(name, 'X', track,
      R"("ts":)" + microseconds(started_, since) + R"(,"dur":)" + microseconds(since, now) +
          R"(,"args":{"tensors":[)" + list + "]}");
}

void Timeline::wait(const std::string& name, Clock::time_point since, const std::string& tensor) {
  std::lock_guard lock(mutex_);
  const std::string fields = R"("cat":"agreement","id2":{"local":")" +
                             std::to_string(++wait_count_) + R"("},"args":{"tensor":)" +
                             in_json(tensor) + R"(},"ts":)";
  add(name, 'b', kNegotiationTrack, fields + microseconds(started_, since));
  add(name, 'e', kNegotiationTrack, fields + microseconds(started_, Clock::now()));
}

void Timeline::mark_cycle() {
  std::lock_guard lock(mutex_);
  if (!marks_cycles_) return;
  add("CYCLE_START", 'i', kNegotiationTrack,
      R"("s":"t","ts":)" + microseconds(started_, Clock::now()));
}

void Timeline::add(const std::string& name, char phase, const std::string& track,
                   const std::string& fields) {
  if (!is_on()) return;
  const auto [entry, is_new] = track_numbers_.try_emplace(track, track_numbers_.size() + 2);
  if (is_new) add("thread_name", 'M', track, R"("args":{"name":)" + in_json(track) + "}");
  unwritten_ += ",\n{\"name\":" + in_json(name) + R"(,"ph":")" + phase + R"(","pid":1,"tid":)" +
                std::to_string(entry->second) + "," + fields + "}";
}

// In whole numbers, which no locale writes with a comma.
std::string Timeline::microseconds(Clock::time_point since, Clock::time_point until) const {
  const auto nanoseconds = std::max<int64_t>((until - since) / std::chrono::nanoseconds(1), 0);
  return std::to_string(nanoseconds / 1000) + "." +
         std::to_string(1000 + nanoseconds % 1000).substr(1);
}

}  // namespace perseus
