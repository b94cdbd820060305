#include "monitor/trace_file.h"

#include <unistd.h>

#include <algorithm>
#include <system_error>
#include <utility>

namespace perseus {
namespace {

constexpr std::string_view kEnding = "\n]\n";
// Perfetto takes a thread whose number is that of a process for that process's main thread.
constexpr size_t kFirstTrack = 1 << 20;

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

TraceFile::TraceFile(int fd, const Topology& topology, int rank_count, const std::string& job)
    : file_(Descriptor::duplicate(fd)), topology_(topology) {
  const auto epoch = std::chrono::system_clock::now().time_since_epoch();
  for (int rank = 0; rank < rank_count; ++rank) {
    const std::string& host = topology.host_name_of(rank);
    JsonObject args;
    args.add("name", "rank " + std::to_string(topology.shown(rank)) + " on " + host);
    args.add("rank", topology.shown(rank)).add("host", host);
    if (rank == 0) {
      args.add("start_time_since_epoch_in_micros", epoch / std::chrono::microseconds(1));
      args.add_json("job", job);
    }
    append(head(rank, "process_name", "M").add("args", args));
  }
}

void TraceFile::add(int rank, const TraceEvent& event, Duration lead) {
  Track& track = track_of(rank, event.track);
  // A better estimate of `lead` must not make two spans overlap.
  const Duration earliest = event.form == TraceEvent::kInterval ? Duration::zero() : track.end;
  const Duration begin = std::max(event.begin - lead - started_, earliest);
  const Duration end = track.end = std::max(event.end - lead - started_, begin);
  const auto at = [&](const char* phase, Duration time) {
    return head(rank, event.name, phase).add("tid", track.number).add("ts", time);
  };
  if (event.form == TraceEvent::kSpan) {
    append(at("X", begin).add("dur", end - begin).add_json("args", event.args));
  } else if (event.form == TraceEvent::kActivity) {
    append(at("B", begin).add_json("args", event.args));
    append(at("E", end));
  } else if (event.form == TraceEvent::kInstant) {
    append(at("i", begin).add("s", "t"));
  } else {
    const auto id = JsonObject().add("local", std::to_string(++interval_count_));
    for (const auto& [phase, time] : {std::pair("b", begin), std::pair("e", end)}) {
      append(at(phase, time).add("cat", event.track).add("id2", id).add_json("args", event.args));
    }
  }
}

TraceFile::Track& TraceFile::track_of(int rank, const std::string& name) {
  const auto [entry, is_new] =
      tracks_.try_emplace({rank, name}, Track{kFirstTrack + tracks_.size()});
  if (is_new) {
    append(head(rank, "thread_name", "M")
               .add("tid", entry->second.number)
               .add("args", JsonObject().add("name", name)));
  }
  return entry->second;
}

JsonObject TraceFile::head(int rank, const std::string& name, const char* phase) const {
  return JsonObject().add("name", name).add("ph", phase).add("pid", topology_.shown(rank) + 1);
}

void TraceFile::append(const JsonObject& event) {
  unwritten_.append(end_ == 0 && unwritten_.empty() ? "[" : ",\n").append(event.text());
}

// Each write goes over the ending of the one before it.
void TraceFile::flush() {
  if (unwritten_.empty()) return;
  const std::string text = std::exchange(unwritten_, {}).append(kEnding);
  if (!write_all(file_.get(), text, end_)) {
    const int cause = errno;
    if (ftruncate(file_.get(), end_) == 0 && end_ > 0) write_all(file_.get(), kEnding, end_);
    throw std::system_error(cause, std::generic_category());
  }
  end_ += static_cast<off_t>(text.size() - kEnding.size());
}

}  // namespace perseus
