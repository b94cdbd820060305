#include "monitor/timeline.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <system_error>
#include <utility>

#include "support/log.h"
#include "support/serial.h"
#include "support/stopwatch.h"
#include "support/threads.h"

namespace perseus {
namespace {

constexpr Duration kLongestWaitForEvents = std::chrono::seconds(5);
constexpr int kWritesBetweenClockChecks = 20;

std::string serialize(const std::vector<TraceEvent>& events, bool is_last) {
  Writer writer;
  writer.number(is_last);
  for (const TraceEvent& event : events) {
    writer.number(event.form);
    writer.text(event.track);
    writer.text(event.name);
    for (const auto time : {event.begin, event.end}) writer.number(time.time_since_epoch().count());
    writer.text(event.args);
  }
  return writer.bytes();
}

TraceEvent read_event(Reader& in) {
  const auto time = [&] { return Clock::time_point(Duration(in.number<Duration::rep>())); };
  return {in.number<TraceEvent::Form>(), in.text(), in.text(), time(), time(), in.text()};
}

}  // namespace

Timeline::Timeline(const Topology& topology, const Health& health, Mail& mail)
    : topology_(topology), health_(health), mail_(mail), clocks_(topology, mail) {
  mail.subscribe(Letter::kTimelineEvents,
                 [this](int from, const std::string& body) { receive(from, body); });
  mail.subscribe(Letter::kTimelineStop, [this](int, const std::string&) { turn_off(); });
  mail.subscribe(Letter::kTimelineComplete, [this](int, const std::string&) {
    Lock lock(mutex_);
    is_complete_ = true;
    changed_.notify_all();
  });
}

void Timeline::start(const Start& start) {
  std::lock_guard one_at_a_time(switch_mutex_);
  if (thread_.joinable()) throw std::invalid_argument("a timeline is being written already");
  const int rank_count = start.has_all_ranks ? topology_.size() : 1;
  Lock lock(mutex_);
  if (topology_.rank() == 0) {
    const auto file = std::make_shared<TraceFile>(start.fd, topology_, rank_count, start.job);
    thread_ = start_thread("perseus-trace", [this, file] { write_until_stopped(*file); });
    for (int rank = 1; rank < rank_count; ++rank) senders_.insert(rank);
  } else {
    thread_ = start_thread("perseus-trace", [this] { send_until_stopped(); });
  }
  marks_cycles_ = start.marks_cycles;
  step_began_ = Clock::now();
  is_complete_ = false;
  is_on_.store(true);
}

void Timeline::stop() {
  std::lock_guard one_at_a_time(switch_mutex_);
  if (!thread_.joinable()) return;
  turn_off();
  thread_.join();
}

void Timeline::turn_off() {
  Lock lock(mutex_);
  is_on_.store(false);
  changed_.notify_all();
}

bool Timeline::wait_while_others_can(Lock& lock, const std::function<bool()>& condition) {
  for (Stopwatch waited; !health_.failed() && waited.read() < kLongestWaitForEvents;) {
    if (changed_.wait_for(lock, kWatchInterval, condition)) break;
  }
  return condition();
}

void Timeline::write_until_stopped(TraceFile& file) {
  Lock lock(mutex_);
  const std::set<int> others = senders_;
  bool can_write = true;
  const auto try_to_write = [&](bool is_last) {
    try {
      write(file, lock, is_last);
    } catch (const std::system_error& error) {
      log_warning("the timeline ends here: " + error.code().message());
      lock.lock();
      is_on_.store(can_write = false);
    }
  };
  for (int writes = 0; is_on() || writes == 0; ++writes) {
    if (!others.empty() && writes % kWritesBetweenClockChecks == 0) clocks_.measure();
    try_to_write(false);
    changed_.wait_for(lock, kWatchInterval, [this] { return !is_on(); });
  }
  for (int rank : senders_) mail_.send(rank, Letter::kTimelineStop);
  if (!wait_while_others_can(lock, [this] { return senders_.empty(); }) && !health_.failed()) {
    log_warning("the timeline lacks the last events of " +
                topology_.list({senders_.begin(), senders_.end()}));
  }
  senders_.clear();
  if (can_write) try_to_write(true);
  own_.clear();
  theirs_.clear();
  for (int rank : others) mail_.send(rank, Letter::kTimelineComplete);
}

// If it throws, the lock is not held.
void Timeline::write(TraceFile& file, Lock& lock, bool is_last) {
  decltype(theirs_) due{{0, std::exchange(own_, {})}};
  for (auto& each : std::exchange(theirs_, {})) {
    const int host = topology_.host_of(each.first);
    const bool waits = !is_last && (!theirs_.empty() || !clocks_.is_settled(host));
    (waits ? theirs_ : due).push_back(std::move(each));
  }
  lock.unlock();
  for (const auto& [rank, events] : due) {
    const std::optional<Duration> lead = clocks_.lead_of(topology_.host_of(rank));
    if (!lead) continue;
    for (const TraceEvent& event : events) file.add(rank, event, *lead);
  }
  file.flush();
  lock.lock();
}

// One rank's last events end it for all, since that rank may be about to close its links.
void Timeline::receive(int from, const std::string& body) {
  Reader in(body);
  const bool is_last = in.number<bool>();
  Events events;
  while (!in.at_end()) events.push_back(read_event(in));
  Lock lock(mutex_);
  if (!senders_.count(from)) {  // it has started after this rank had ended
    return mail_.send(from, is_last ? Letter::kTimelineComplete : Letter::kTimelineStop);
  }
  theirs_.emplace_back(from, std::move(events));
  if (!is_last) return;
  senders_.erase(from);
  is_on_.store(false);
  changed_.notify_all();
}

void Timeline::send_until_stopped() {
  Lock lock(mutex_);
  for (bool is_last = false; !is_last;) {
    is_last = changed_.wait_for(lock, kWatchInterval, [this] { return !is_on(); });
    const Events events = std::exchange(own_, {});
    if (events.empty() && !is_last) continue;
    lock.unlock();
    mail_.send(0, Letter::kTimelineEvents, serialize(events, is_last));
    lock.lock();
  }
  wait_while_others_can(lock, [this] { return is_complete_; });
}

void Timeline::add(TraceEvent event) {
  Lock lock(mutex_);
  if (is_on()) own_.push_back(std::move(event));
}

void Timeline::span(std::string track, std::string name, Clock::time_point since,
                    const JsonObject& args) {
  add({TraceEvent::kSpan, std::move(track), std::move(name), since, Clock::now(), args.text()});
}

void Timeline::interval(std::string track, std::string name, Clock::time_point since,
                        const JsonObject& args) {
  add({TraceEvent::kInterval, std::move(track), std::move(name), since, Clock::now(), args.text()});
}

void Timeline::activity(const std::string& name, Clock::time_point since, const JsonObject& args) {
  const long thread = syscall(SYS_gettid);
  const std::string track =
      name + (thread == getpid() ? "" : " on thread " + std::to_string(thread));
  add({TraceEvent::kActivity, track, name, since, Clock::now(), args.text()});
}

void Timeline::end_wait(const Meter::Wait& wait) {
  if (!is_on() || wait.is_passive()) return;
  const auto [operation, call_site] = wait.subject();
  activity("wait", wait.since(),
           JsonObject().add("operation", operation).add("call_site", call_site));
}

void Timeline::mark_cycle() {
  Lock lock(mutex_);
  if (!marks_cycles_) return;
  lock.unlock();
  const auto now = Clock::now();
  add({TraceEvent::kInstant, "agreement", "CYCLE_START", now, now, {}});
}

void Timeline::end_step(uint64_t number) {
  if (!is_on()) return;
  Lock lock(mutex_);
  const auto now = Clock::now(), began = std::exchange(step_began_, now);
  lock.unlock();
  add({TraceEvent::kActivity, "step", "step", began, now, JsonObject().add("step", number).text()});
}

}  // namespace perseus
