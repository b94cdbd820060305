#include "monitor/status_lines.h"

#include <unistd.h>

#include "support/json.h"
#include "support/meter.h"

namespace perseus {

std::string job_line(const Topology& topology) {
  std::vector<JsonObject> ranks(topology.size());
  for (int rank = 0; rank < topology.size(); ++rank) {
    ranks[rank].add("rank", topology.shown(rank)).add("host", topology.host_name_of(rank));
  }
  return JsonObject().add("ranks", ranks).text() + "\n";
}

std::string rank_line(const Topology& topology, const StackSource& stacks) {
  std::vector<JsonObject> threads;
  for (const Stack& stack : stacks ? stacks() : std::vector<Stack>()) {
    threads.emplace_back().add("is_main", stack.is_main).add("frames", stack.frames);
  }
  const Meter::Pace pace = meter().pace();
  JsonObject line;
  line.add("rank", topology.shown(topology.rank())).add("pid", getpid()).add("step", pace.steps);
  if (pace.step_time) line.add("step_time", *pace.step_time);
  line.add("since_last_step", pace.since_last_step).add("elapsed", pace.elapsed);
  line.add("waited", pace.times.waited).add("exposed", pace.times.exposed);
  if (const auto waiting = meter().waiting()) {
    line.add("waiting", JsonObject()
                            .add("operation", waiting->subject.operation)
                            .add("call_site", waiting->subject.call_site)
                            .add("duration", waiting->duration)
                            .add("is_passive", waiting->is_passive));
  }
  if (stacks) line.add("stacks", threads);
  return line.text() + "\n";
}

}  // namespace perseus
