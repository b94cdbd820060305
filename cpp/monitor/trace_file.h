#pragma once

#include <sys/types.h>

#include <map>
#include <string>

#include "support/descriptor.h"
#include "support/json.h"
#include "support/topology.h"

namespace perseus {

struct TraceEvent {
  enum Form : uint8_t {
    kSpan,      // of a lane. Those of one track do not overlap.
    kActivity,  // the same of the program, in a form that readers of Horovod's events pass over
    kInterval,  // these may overlap
    kInstant,
  };

  Form form;
  std::string track;
  std::string name;
  Clock::time_point begin;
  Clock::time_point end;
  std::string args;  // a JSON object
};

// A trace in Chrome's JSON format, with a process for each rank. It is valid after each flush, in
// case the job is killed.
class TraceFile {
 public:
  // Writes to a copy of `fd`, an empty file. `job` is a JSON object that describes it.
  TraceFile(int fd, const Topology& topology, int rank_count, const std::string& job);

  // `lead` is how far that rank's clock is ahead of this one's.
  void add(int rank, const TraceEvent& event, Duration lead);
  // Throws std::system_error, and leaves the file as the last flush did.
  void flush();

 private:
  struct Track {
    size_t number;
    Duration end{};
  };

  Track& track_of(int rank, const std::string& name);
  JsonObject head(int rank, const std::string& name, const char* phase) const;
  void append(const JsonObject& event);

  const Descriptor file_;
  const Topology& topology_;
  const Clock::time_point started_ = Clock::now();
  std::map<std::pair<int, std::string>, Track> tracks_;
  uint64_t interval_count_ = 0;
  std::string unwritten_;
  off_t end_ = 0;
};

}  // namespace perseus
