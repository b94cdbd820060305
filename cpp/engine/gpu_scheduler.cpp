#include "engine/gpu_scheduler.h"

#include "engine/execute.h"
#include "engine/tracing.h"
#include "support/hash.h"

namespace perseus {
namespace {

enum Purpose : uint64_t { kOpened = 101, kLocated, kResend };

// A smaller sum does not open a lane that the user has not asked for, unless it is a gradient.
constexpr size_t kBytesWorthALane = 1 << 20;

uint64_t continuation_key(Purpose purpose, uint64_t owner, uint64_t number) {
  return std::max<uint64_t>(Hash(purpose).add(owner).add(number).value(), Ticket::kEventCount);
}

std::vector<Mark> take_marks(const Operations& operations) {
  std::vector<Mark> marks;
  for (const OperationPtr& operation : operations) {
    for (Mark& mark : std::exchange(operation->ready, {})) {
      if (marks.empty() || marks.back() != mark) marks.push_back(std::move(mark));  // as in a group
    }
  }
  return marks;
}

bool is_unconfirmed(const OperationPtr& operation) {
  return operation->is_used_early && operation->state() != Operation::State::Done;
}

int device_of(const Operations& operations) { return operations.front()->request.gpu->device; }

}  // namespace

GpuScheduler::GpuScheduler(const Options& options, int concurrency, std::mutex& mutex,
                           Health& health, Timeline& timeline, ProcessSets& sets,
                           Negotiator& negotiator, Executor& executor)
    : options_(options),
      mutex_(mutex),
      health_(health),
      timeline_(timeline),
      sets_(sets),
      negotiator_(negotiator),
      executor_(executor),
      gpu_(options.gpu, options.timeout, concurrency, health, timeline, hooks()) {}

GpuHooks GpuScheduler::hooks() {
  const auto agree = [this](uint32_t set, uint64_t number, std::function<void()> resume) {
    std::lock_guard lock(mutex_);
    continue_later(set, continuation_key(kResend, set, number), {{}, std::move(resume)});
  };
  const auto report_stall = [this] {
    std::lock_guard lock(mutex_);
    if (launched_ > 0 && !health_.failed())
      negotiator_.post({Ticket::kGpuStall, 0, Ticket::kImmediate});
  };
  const auto fail = [this](const std::exception& error) {
    health_.await_diagnosis();
    health_.fail_here(error);
  };
  return {agree, fail, report_stall};
}

void GpuScheduler::note_submitted(const OperationPtr& operation) {
  if (own_.size() >= own_at_next_sweep_) {
    const auto is_over = [](const OperationPtr& each) {
      return each->is_finished() && !is_unconfirmed(each);
    };
    own_.erase(std::remove_if(own_.begin(), own_.end(), is_over), own_.end());
    own_at_next_sweep_ = 2 * own_.size();
  }
  own_.push_back(operation);
  if (operation->request.set == 0 && !operation->is_in_order) {
    const uint64_t key = operation->ticket.key;
    ticket_order_ += Hash(std::exchange(last_key_, key)).add(key).value();
  }
  for (const GpuPlace& place : operation->places) {
    if (place.device == gpu_.home() || std::exchange(has_told_of_several_gpus_, true)) continue;
    // The tickets of a set on one host would overtake the one that goes by way of rank 0.
    for (uint16_t hosts : {1, 0})
      negotiator_.post({Ticket::kSeveralGpus, 0, Ticket::kImmediate, 0, hosts});
  }
}

OperationPtr GpuScheduler::first_unplaced() const {
  const auto found = std::find_if(own_.begin(), own_.end(), [](const OperationPtr& each) {
    return !each->is_in_order && !each->has_reached(Operation::Stage::Queued);
  });
  return found == own_.end() ? nullptr : *found;
}

Operations GpuScheduler::unconfirmed() const {
  Operations found;
  std::copy_if(own_.begin(), own_.end(), std::back_inserter(found), is_unconfirmed);
  return found;
}

bool GpuScheduler::apply(const Ticket& decision) {
  if (decision.key == Ticket::kSeveralGpus) {
    (decision.is_for_one_host() ? host_has_several_gpus_ : job_has_several_gpus_) = true;
    return true;
  }
  if (decision.key == Ticket::kGpuStall) {
    executor_.push({{}, [this, position = program_order_.count](Lane& lane, const Operations&) {
                      if (auto stall = gpu_.examine_stall(lane, position)) health_.fail(*stall);
                      return std::exception_ptr();
                    }});
    return true;
  }
  if (continuations_.empty()) return false;
  const auto found = continuations_.extract(decision.key);
  if (found) found.mapped().resume();
  return !found.empty();
}

void GpuScheduler::schedule(Operations group) {
  const Request& request = group.front()->request;
  const bool needs_rows = request.sizes_output_late() && !request.has_output;
  if (needs_rows || may_have_several_gpus(request.set)) return locate(std::move(group));
  const Topology& topology = sets_.at(request.set).topology;
  const auto collective = std::make_shared<Collective>(collective_of(topology, group));
  if (request.has_output)
    place_output(*collective, request, std::vector<uint64_t>(topology.size(), 1));
  dispatch({std::move(group), collective}, {});
}

bool GpuScheduler::may_have_several_gpus(uint32_t set) const {
  return sets_.at(set).topology.host_count() == 1 ? host_has_several_gpus_ : job_has_several_gpus_;
}

// The ranks tell each other on which GPUs the tensors are, and how many rows they have.
void GpuScheduler::locate(Operations group) {
  const uint32_t set = group.front()->request.set;
  const auto items = std::make_shared<std::map<DeviceMap, Item>>();
  const auto run = [this, items, asks = may_have_several_gpus(set)](Lane& lane,
                                                                    const Operations& operations) {
    std::vector<uint64_t> own;
    for (const OperationPtr& operation : operations) {
      const int device = operation->request.gpu->device;
      own.push_back(device == gpu_.home() ? 0 : device + 1);
    }
    const std::vector<uint64_t> all = asks ? lane.gather(own) : own;
    for (size_t index = 0; index < own.size(); ++index) {
      DeviceMap devices;
      for (size_t at = index; at < all.size(); at += own.size()) devices.push_back(all[at]);
      if (*std::max_element(devices.begin(), devices.end()) == 0) devices.clear();
      (*items)[devices].operations.push_back(operations[index]);
    }
    for (auto& [devices, item] : *items) {
      item.collective =
          std::make_shared<Collective>(collective_of(lane.topology(), item.operations));
      Operation& first = *item.operations.front();
      if (!first.request.sizes_output_late()) continue;
      allocate_output(*item.collective, lane, first.request);
      first.ready.push_back(gpu_.mark_allocation(*first.request.gpu));
    }
    return std::exception_ptr();
  };
  const auto resume = [this, items] {
    for (auto& [devices, item] : *items) dispatch(std::move(item), devices);
  };
  const uint64_t key = continuation_key(kLocated, set, ++locate_counts_[set]);
  const auto hand_over = [this, set, key, resume](const Operations& operations) {
    continue_later(set, key, {operations, resume});
  };
  executor_.push({std::move(group), run, hand_over, set});
}

void GpuScheduler::dispatch(Item item, const DeviceMap& devices) {
  const uint32_t set = item.operations.front()->request.set;
  Hash id(set);
  for (uint64_t device : devices) id.add(device);
  Line& line = lines_.try_emplace({set, devices}, Line{set, id.value()}).first->second;
  line.waiting.push_back(std::move(item));
  if (line.waiting.size() == 1) advance(line);
}

size_t GpuScheduler::demand_of(const Line& line, const Item& item) const {
  const Collective& collective = *item.collective;
  if (!line.circuit || collective.kind != Kind::Allreduce || collective.lanes == 1) return 0;
  const size_t bytes = collective.payload.count() * size_of(collective.reduction.type);
  const bool is_gradient = item.operations.front()->request.is_gradient;
  if (options_.gpu.fits_lanes && !is_gradient && bytes < kBytesWorthALane) return 0;
  const size_t buffer = line.circuit->setting.buffer_bytes;
  return (bytes + buffer - 1) / buffer;
}

// Passes on what is waiting, up to an item that needs a lane which is not open yet.
void GpuScheduler::advance(Line& line) {
  for (; !line.waiting.empty(); line.waiting.pop_front()) {
    if (!line.is_set_up) return open_lane(line);
    Item& item = line.waiting.front();
    const size_t demand = demand_of(line, item);
    const size_t allowed = std::min<size_t>(line.most_lanes, item.collective->lanes);
    if (demand > 0 && line.lanes < std::min(line.demand + demand, allowed)) return open_lane(line);
    line.demand += demand;
    if (line.circuit) {
      launch(line, item);
      continue;
    }
    const auto run = [this, collective = item.collective](Lane& lane, const Operations& all) {
      gpu_.run_through_host(lane, device_of(all), *collective, take_marks(all));
      return std::exception_ptr();
    };
    executor_.push({std::move(item.operations), run, {}, line.set});
  }
}

void GpuScheduler::open_lane(Line& line) {
  const auto opened = std::make_shared<Circuit*>(line.circuit);
  const int device = device_of(line.waiting.front().operations);
  const auto run = [this, opened, device, set = line.set, id = line.id](Lane& lane, const auto&) {
    if (!*opened) {
      *opened = gpu_.set_up(lane, device, set, id, set == 0 ? options_.lanes : 1);
    } else if (!gpu_.add_lane(lane, **opened)) {
      *opened = nullptr;
    }
    return std::exception_ptr();
  };
  const auto resume = [this, &line, opened] {
    if (!std::exchange(line.is_set_up, true)) line.circuit = *opened;
    line.most_lanes = *opened ? line.circuit->setting.route.lanes : line.lanes;
    if (*opened) launch({*line.circuit, ++line.lanes, std::nullopt}, {});
    advance(line);
  };
  const uint64_t key = continuation_key(kOpened, line.id, line.lanes);
  const auto hand_over = [this, resume, key, set = line.set](const Operations&) {
    negotiator_.release_log();
    continue_later(set, key, {{}, resume});
  };
  // A set-up could else wait for a collective that a peer has not come to yet.
  negotiator_.hold_log();
  executor_.push({{}, run, hand_over, line.set});
}

int GpuScheduler::lanes_of(uint32_t set) const {
  const auto found = lines_.find({set, {}});
  return found != lines_.end() && found->second.circuit ? found->second.most_lanes : 0;
}

void GpuScheduler::launch_in_order(const OperationPtr& operation) {
  operation->is_in_order = true;
  note_submitted(operation);
  const uint32_t set = operation->request.set;
  const Collective collective = collective_of(sets_.at(set).topology, {operation});
  program_order_.digest = Hash(program_order_.digest).add(operation->ticket.signature).value();
  launch(lines_.at({set, {}}), {{operation}, std::make_shared<Collective>(collective)},
         ++program_order_.count);
}

// Only sums take turns: NCCL would connect and allocate for the rest on each further lane.
void GpuScheduler::launch(Line& line, const Item& item, uint64_t position) {
  const Operations& operations = item.operations;
  const Kind kind = item.collective->kind;
  const size_t lanes = kind == Kind::Allreduce ? item.collective->lanes : 1;
  Launcher::Work work{*line.circuit, std::min(lanes, line.lanes), std::move(*item.collective),
                      take_marks(operations)};
  work.launched = [this, operations](const std::vector<Mark>& ends, bool is_final) {
    std::lock_guard lock(mutex_);
    for (const OperationPtr& operation : operations) operation->note_launched(ends, is_final);
    executor_.wake_callers();
  };
  work.position = position;
  work.resends = operations.front()->request.resends;
  if (timeline_.is_on()) {
    work.activity = activity_of(kind);
    work.args = trace_args(operations, sets_.at(line.set).topology);
  }
  launch(std::move(work), operations);
}

void GpuScheduler::launch(Launcher::Work work, const Operations& operations) {
  work.done = [this, operations](bool succeeded, const Launcher::Pieces& overflowed) {
    std::lock_guard lock(mutex_);
    --launched_;
    for (const OperationPtr& operation : operations) operation->overflowed = overflowed;
    executor_.conclude(operations, succeeded ? nullptr : health_.error());
  };
  if (gpu_.launcher().push(std::move(work))) {
    ++launched_;
  } else {
    executor_.conclude(operations, health_.error());
  }
}

void GpuScheduler::continue_later(uint32_t set, uint64_t key, Continuation continuation) {
  if (health_.failed()) return executor_.conclude(continuation.operations, health_.error());
  continuations_.emplace(key, std::move(continuation));
  negotiator_.post(sets_.at(set).addressed({key, 0, 0}));
}

bool GpuScheduler::is_idle() const {
  const auto waits = [](const auto& line) { return !line.second.waiting.empty(); };
  return launched_ == 0 && continuations_.empty() &&
         std::none_of(lines_.begin(), lines_.end(), waits);
}

void GpuScheduler::forget(uint32_t set) {
  lines_.erase(lines_.lower_bound({set, {}}), lines_.lower_bound({set + 1, {}}));
  locate_counts_.erase(set);
}

// What has been launched is failed by the launcher, once the GPU has let go of it.
void GpuScheduler::on_failure() {
  if (!unconfirmed().empty()) options_.gpu.interrupt(health_.cause());
  for (auto& [key, line] : lines_) {
    for (const Item& item : std::exchange(line.waiting, {})) {
      executor_.conclude(item.operations, health_.error());
    }
  }
  for (const auto& [key, continuation] : std::exchange(continuations_, {})) {
    executor_.conclude(continuation.operations, health_.error());
  }
  gpu_.notice_failure();
}

}  // namespace perseus
