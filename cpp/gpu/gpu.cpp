#include "gpu/gpu.h"

#include <sstream>

#include "gpu/route.h"
#include "support/last_resort.h"
#include "support/mapping.h"

namespace perseus {
namespace {

// Connecting many ranks takes NCCL far longer than any collective.
constexpr int kTimeoutsToConnect = 5;

// A rank may be in many process sets.
constexpr size_t kSetsToALargestBuffer = 4;

// A lane that the user has not asked for leaves at least this much of the GPU free.
constexpr size_t kRoomForAFurtherLane = size_t{2} << 30;

cuda::Stream as_stream(uintptr_t handle) { return reinterpret_cast<cuda::Stream>(handle); }

}  // namespace

Gpu::Gpu(GpuOptions options, Duration timeout, int concurrency, const Health& health,
         Timeline& timeline, GpuHooks hooks)
    : options_(std::move(options)),
      timeout_(timeout),
      concurrency_(concurrency),
      health_(health),
      timeline_(timeline),
      hooks_(std::move(hooks)) {}

// Null once the job is over.
std::shared_ptr<Device> Gpu::open(int ordinal) {
  std::lock_guard lock(mutex_);
  if (closed_) return nullptr;
  if (!resources_.count(ordinal)) {
    resources_.emplace(ordinal, Resources{std::make_shared<Device>(ordinal)});
  }
  home_ = home_.value_or(ordinal);
  return resources_.at(ordinal).device;
}

Gpu::Resources& Gpu::resources_of(int ordinal) {
  std::lock_guard lock(mutex_);
  return resources_.at(ordinal);
}

std::vector<Mark> Gpu::mark(const GpuPlace& place) {
  const auto device = open(place.device);
  if (!device) return {};
  const Device::Scope scope(*device);
  std::vector<Mark> marks;
  for (uintptr_t stream : place.streams) {
    if (device->is_capturing(as_stream(stream))) {
      throw std::invalid_argument("a collective cannot be captured in a CUDA graph");
    }
    marks.push_back(device->mark(as_stream(stream)));
  }
  return marks;
}

std::vector<Mark> Gpu::mark_all(const std::vector<GpuPlace>& places) {
  std::vector<Mark> marks;
  for (const GpuPlace& place : places) {
    for (Mark& each : mark(place)) marks.push_back(std::move(each));
  }
  return marks;
}

void Gpu::make_wait(const GpuPlace& place, const std::vector<Mark>& marks) {
  const auto device = open(place.device);
  if (!device) return;
  const Device::Scope scope(*device);
  for (uintptr_t stream : place.streams) {
    // CUDA refuses a wait for what is outside a capture, and torch has synchronized before one.
    if (device->is_capturing(as_stream(stream))) continue;
    for (const Mark& mark : marks) device->make_wait(as_stream(stream), mark);
  }
}

// Only the default stream counts. Others, such as FSDP's, exist to wait while that one computes.
void Gpu::meter_wait(const GpuPlace& place, std::function<bool()> is_over,
                     std::function<Meter::Wait::Subject()> describe) {
  if (!std::count(place.streams.begin(), place.streams.end(), 0)) return;
  const auto device = open(place.device);
  if (!device) return;
  const Device::Scope scope(*device);
  if (device->is_capturing(nullptr)) return;
  StreamWaits::Item item{device, device->mark(nullptr), std::move(is_over), std::move(describe)};
  std::lock_guard lock(mutex_);
  if (!closed_) launcher_->stream_waits().add(std::move(item));
}

bool Gpu::is_capturing(const GpuPlace& place) {
  const auto device = open(place.device);
  if (!device) return false;
  const Device::Scope scope(*device);
  return device->is_capturing(as_stream(place.streams.at(0)));
}

std::optional<int> Gpu::home() {
  std::lock_guard lock(mutex_);
  return home_;
}

// The default stream waits for every thread's own, whose handle would mean another stream here.
Mark Gpu::mark_allocation(const GpuPlace& place) {
  const uintptr_t stream = place.streams.at(0);
  Device& device = *resources_of(place.device).device;
  const Device::Scope scope(device);
  return device.mark(as_stream(stream == cuda::kStreamPerThread ? 0 : stream));
}

// Allocations may wait for collectives that are spinning. Those end all the same: they are no later
// in the log than this, and every rank's launcher goes on meanwhile.
Circuit* Gpu::set_up(Lane& lane, int ordinal, uint32_t set, uint64_t id, int most_lanes) {
  Resources& resources = resources_of(ordinal);
  Device& device = *resources.device;
  const Device::Scope scope(device);
  std::optional<nccl::Api> api;
  const GpuRoute route = agree_on_route(lane, device, most_lanes, options_, api);
  prepare(resources, route);
  std::shared_ptr<Circuit> circuit;
  if (route.way != GpuRoute::kCpuReduce) {
    const size_t largest = options_.largest_buffer / (set == 0 ? 1 : kSetsToALargestBuffer);
    const size_t bytes =
        std::min(largest, options_.buffer_budget / route.lanes) / kAlignment * kAlignment;
    circuit = std::make_shared<Circuit>(
        set, id,
        LaneSetting{device, *resources.module, lane.topology(), route, api, bytes,
                    options_.parts_in_flight, resources.last_collective});
    if (route.way == GpuRoute::kNccl) options_.before_connecting(route.orders_launches);
    launcher_->add(circuit);
    open_lane(lane, *circuit);
  }
  std::unique_lock lock(mutex_);
  const bool is_news = set == 0 && !std::exchange(has_announced_, true);
  lock.unlock();
  if (is_news) options_.announce(route);
  return circuit.get();
}

void Gpu::prepare(Resources& resources, const GpuRoute& route) {
  std::lock_guard one_at_a_time(preparing_);
  Device& device = *resources.device;
  if (!resources.module) resources.module = std::make_unique<KernelModule>(device);
  if (route.way == GpuRoute::kCpuReduce) {
    if (std::exchange(resources.has_stages, true)) return;
    std::list<CpuReduce> stages;
    for (int i = 0; i < concurrency_; ++i) {
      stages.emplace_back(device, *resources.module, health_, options_.chunk_bytes);
    }
    std::lock_guard lock(mutex_);
    resources.idle_stages = std::move(stages);
  } else if (!launcher_) {
    std::lock_guard lock(mutex_);
    launcher_ = std::make_unique<Launcher>(health_, timeline_, hooks_);
    watchdog_ =
        std::make_unique<Watchdog>(*launcher_, timeout_, options_.abort_limit, health_, hooks_);
  }
}

bool Gpu::add_lane(Lane& lane, Circuit& circuit) {
  const Device& device = circuit.setting.device;
  const Device::Scope scope(device);
  if (options_.fits_lanes) {
    const std::vector<uint64_t> free = lane.gather(uint64_t{device.free_memory()});
    if (*std::min_element(free.begin(), free.end()) < kRoomForAFurtherLane) return false;
  }
  open_lane(lane, circuit);
  return true;
}

void Gpu::open_lane(Lane& lane, Circuit& circuit) {
  const LaneSetting& setting = circuit.setting;
  const int index = static_cast<int>(circuit.lanes.size());
  auto opened = std::make_unique<GpuLane>(setting, index);
  if (setting.route.way == GpuRoute::kNccl) {
    opened->connect(Communicators::connect(lane, setting.device.shared_from_this(), *setting.api,
                                           setting.route, index, kTimeoutsToConnect * timeout_,
                                           health_));
  }
  launcher_->add(circuit, std::move(opened));
}

void Gpu::forget(uint32_t set) {
  std::unique_lock lock(mutex_);
  Launcher* const launcher = launcher_.get();
  lock.unlock();
  if (launcher) launcher->remove(set);
}

// The stages are this rank's own affair, so any idle one will do.
void Gpu::run_through_host(Lane& lane, int ordinal, const Collective& collective,
                           const std::vector<Mark>& ready) {
  std::list<CpuReduce>& idle = resources_of(ordinal).idle_stages;
  std::list<CpuReduce> taken;
  std::unique_lock lock(mutex_);
  taken.splice(taken.end(), idle, idle.begin());
  lock.unlock();
  std::exception_ptr error;
  try {
    taken.front().run(lane, collective, ready);
  } catch (const std::exception&) {
    error = std::current_exception();  // to free the stage here would wait for the device
  }
  lock.lock();
  idle.splice(idle.end(), taken);
  if (error) std::rethrow_exception(error);
}

std::optional<Failure> Gpu::examine_stall(Lane& lane, uint64_t position) {
  std::unique_lock lock(mutex_);
  const Watchdog::Verdict own = watchdog_ ? watchdog_->verdict() : Watchdog::Verdict{};
  lock.unlock();
  const std::vector<uint64_t> states = lane.gather(uint64_t{own.state});
  const std::vector<uint64_t> awaited = lane.gather(own.position);
  const std::vector<uint64_t> reached = lane.gather(position);
  const uint64_t reached_by_all = *std::min_element(reached.begin(), reached.end());
  std::vector<int> stalled;
  for (int rank = 0; rank < lane.topology().size(); ++rank) {
    if (states[rank] == Watchdog::kActive) return {};
    // Work that no ticket has placed may wait for a rank whose program has not come so far.
    if (states[rank] == Watchdog::kStalled && awaited[rank] <= reached_by_all) {
      stalled.push_back(rank);
    }
  }
  if (stalled.empty()) return {};
  std::ostringstream cause;
  const Topology& topology = lane.topology();
  cause << topology.who(topology.rank()) << " failed: NCCL has made no progress on "
        << topology.list(stalled) << " for " << to_seconds(timeout_)
        << " s (GLOO_TIMEOUT_SECONDS), though every rank is alive and has its tensors ready. "
           "Suspect the links between the GPUs; NCCL_DEBUG=INFO tells more";
  const int culprit = stalled.size() == 1 ? stalled[0] : Failure::kNobody;
  return Failure::blaming(Failure::kStalled, topology, culprit, cause.str());
}

void Gpu::notice_failure() {
  std::lock_guard lock(mutex_);
  if (watchdog_) watchdog_->wake();
}

void Gpu::close() {
  std::unique_lock lock(mutex_);
  closed_ = true;
  auto resources = std::exchange(resources_, {});
  std::unique_ptr<Watchdog> watchdog = std::move(watchdog_);
  lock.unlock();
  if (resources.empty()) return;
  // Freeing waits for the whole device, where a kernel of the user's may wait for a lost rank.
  const LastResort last_resort(options_.abort_limit,
                               "ending the process, since the GPU does not stop after: " +
                                   (health_.failed() ? health_.cause().text : "shutdown()"));
  watchdog.reset();
  launcher_.reset();
  resources.clear();
}

}  // namespace perseus
