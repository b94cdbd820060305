#include "gpu/launcher.h"

#include <sys/prctl.h>

#include <numeric>

#include "support/hash.h"
#include "support/napper.h"
#include "support/threads.h"

namespace perseus {
namespace {

// An aborted collective may hand its peers rubbish, so they get this long to hear of the failure.
constexpr Duration kTimeToSpreadFailure = std::chrono::milliseconds(250);

const std::vector<Segment*>& segments_of(const Launcher::Work& work) {
  static const std::vector<Segment*> kNone;
  return work.collective ? work.collective->payload.segments() : kNone;
}

}  // namespace

Launcher::Launcher(const Health& health, Timeline& timeline, const GpuHooks& hooks)
    : health_(health), timeline_(timeline), hooks_(hooks) {
  thread_ = start_thread("perseus-gpu", [this] {
    prctl(PR_SET_TIMERSLACK, 1000);  // or the shortest nap would last 50 us longer
    try {
      return serve();
    } catch (const std::exception& error) {
      hooks_.fail(error);
    }
    give_up();
  });
}

Launcher::~Launcher() {
  {
    std::lock_guard lock(mutex_);
    closed_ = true;
  }
  changed_.notify_all();
  thread_.join();
  abort_communicators();
}

void Launcher::add(std::shared_ptr<Circuit> circuit) {
  std::lock_guard lock(mutex_);
  circuits_.emplace(circuit->set, std::move(circuit));
}

void Launcher::add(Circuit& circuit, std::unique_ptr<GpuLane> lane) {
  std::lock_guard lock(mutex_);
  circuit.lanes.push_back(std::move(lane));
}

void Launcher::remove(uint32_t set) {
  decltype(circuits_) removed;  // freed last, since that waits for the whole device
  std::lock_guard lock(mutex_);
  while (auto circuit = circuits_.extract(set)) removed.insert(std::move(circuit));
}

bool Launcher::push(Work given) {
  std::lock_guard lock(mutex_);
  if (closed_) return false;
  progress_ += works_.empty();
  const auto work = works_.insert(works_.end(), {std::move(given), {}});
  Circuit& circuit = work->circuit;
  work->pieces =
      work->collective ? circuit.lanes[0]->cut(*work->collective) : std::vector<Piece>(1);
  for (const Segment* segment : segments_of(*work)) {
    auto writer = std::exchange(last_writers_[segment->out], work->ends);
    if (writer) work->follows.insert(std::move(writer));
  }
  Pieces due = work->resends;
  if (due.empty()) {
    // Empty work takes a step too, so that `done` is always called by the launching thread.
    due.resize(std::max<size_t>(work->pieces.size(), 1));
    std::iota(due.begin(), due.end(), 0);
  }
  work->unlaunched = work->unfinished = due.size();
  for (size_t piece : due) {
    const bool takes_turns = work->collective && work->lanes > 1;
    const size_t lane = takes_turns ? circuit.turns++ % work->lanes : work->lanes - 1;
    waiting_.push_back({work, piece, circuit.lanes.at(lane).get(), !work->resends.empty()});
  }
  has_news_ = true;
  changed_.notify_all();
  return true;
}

void Launcher::serve() {
  const auto is_called = [this] { return has_news_ || closed_ || health_.failed(); };
  for (Napper napper;;) {
    health_.check();
    const bool launched = launch_next();
    const bool landed = land_finished();
    stream_waits_.poll();
    if (landed || launched) {
      napper = {};
      continue;
    }
    std::unique_lock lock(mutex_);
    if (closed_) return;
    if (flights_.empty()) {
      changed_.wait(lock, is_called);
    } else if (const Duration pause = napper.pause(); pause > Duration::zero()) {
      changed_.wait_for(lock, pause, is_called);
    } else {
      lock.unlock();
      std::this_thread::yield();
    }
  }
}

bool Launcher::launch_next() {
  std::unique_lock lock(mutex_);
  has_news_ = false;
  if (waiting_.empty()) return false;
  const Step step = waiting_.front();
  const bool is_empty = step.work->pieces.empty();
  if (!is_empty && !step.lane->has_room_for(step.work->pieces[step.piece])) return false;
  waiting_.pop_front();
  if (!is_empty) begun_.push_back(step.work);
  lock.unlock();
  is_empty ? finish(step.work) : launch(step);
  return true;
}

void Launcher::launch(const Step& step) {
  Accepted& work = *step.work;
  GpuLane& lane = *step.lane;
  Device& device = work.circuit.setting.device;
  const Device::Scope scope(device);
  for (const auto& ends : work.follows) {
    for (const auto& [_, end] : *ends) device.make_wait(lane.stream(), end);
  }
  if (work.collective) {
    const Compress compress = compression_for(step);
    work.is_final &= compress == Compress::Nowhere && !work.collective->payload.checks_finite();
    lane.enqueue(*work.collective, work.pieces[step.piece], compress, work.ready);
  } else {
    lane.warm_up();
  }
  const Mark end = (*work.ends)[&lane] = device.mark(lane.stream());
  flights_[&lane].push_back({step, work.circuit.launches++, end});
  if (work.unlaunched == 0 || --work.unlaunched > 0) return;
  std::vector<Mark> ends;
  for (const auto& [_, last] : *work.ends) ends.push_back(last);
  work.launched(std::move(ends), work.is_final);
}

Compress Launcher::compression_for(const Step& step) {
  const Collective& collective = *step.work->collective;
  const LaneSetting& setting = step.work->circuit.setting;
  Backoff& backoff = step.work->circuit.backoff;
  Compress where = collective.compress;
  if (where == Compress::BetweenHosts && !setting.route.casts_between_levels()) {
    where = setting.topology.host_count() > 1 ? Compress::Everywhere : Compress::Nowhere;
  }
  const Reduction& reduction = collective.reduction;
  if (where == Compress::Nowhere || Wire::is_narrow(reduction) || reduction.block_bits()) {
    return Compress::Nowhere;
  }
  const Backoff::Key key{reduction.identity, step.piece};
  if (step.is_resend) backoff.note_overflow(key);
  return !step.is_resend && backoff.should_compress(key) ? where : Compress::Nowhere;
}

bool Launcher::land_finished() {
  bool landed = false;
  for (auto next = flights_.begin(); next != flights_.end();) {
    const auto entry = next++;
    std::deque<Flight>& flights = entry->second;
    {
      Flight& first = flights.front();
      const Step& oldest = first.step;
      const Device& device = oldest.work->circuit.setting.device;
      const Device::Scope scope(device);
      const bool has_ended = device.has_passed(first.end);
      if (!first.transfer && (has_ended || device.has_passed(oldest.work->ready))) {
        first.started_at = Clock::now();
        first.transfer = std::make_unique<Meter::Transfer>();
      }
      // After the query, because a collective also ends when it fails or is aborted.
      if (oldest.lane->communicators()) oldest.lane->communicators()->check();
      health_.check();
      if (!has_ended) continue;
    }
    const Flight flight = std::move(flights.front());
    flights.pop_front();
    if (timeline_.is_on()) trace(flight);
    if (flights.empty()) flights_.erase(entry);
    land(flight);
    landed = true;
  }
  return landed;
}

// As the host sees it: from the poll that finds it ready to the one that finds it over.
void Launcher::trace(const Flight& flight) {
  const Accepted& work = *flight.step.work;
  if (work.activity.empty()) return;
  const std::string track = work.circuit.set == 0
                                ? "GPU lane " + std::to_string(flight.step.lane->index())
                                : "GPU lane of " + work.circuit.setting.topology.list_all();
  timeline_.span(
      track, work.activity, flight.started_at,
      JsonObject(work.args).add("piece", flight.step.piece).add("pieces", work.pieces.size()));
}

// All ranks see the same overflow, but each at a moment of its own. Negotiation gives the second
// attempt its place among the launches.
void Launcher::land(const Flight& flight) {
  const Step step = flight.step;
  Accepted& work = *step.work;
  {
    std::lock_guard lock(mutex_);
    begun_.erase(std::find(begun_.begin(), begun_.end(), step.work));
    ++progress_;
  }
  const bool has_overflowed = !step.lane->retire(work.pieces[step.piece]);
  if (has_overflowed && work.position == 0) {
    const uint64_t number = Hash(work.circuit.id).add(flight.number).value();
    return hooks_.agree(work.circuit.set, number, [this, step] {
      std::lock_guard lock(mutex_);
      if (!closed_) waiting_.push_back({step.work, step.piece, step.lane, true});
      has_news_ = true;
      changed_.notify_all();
    });
  }
  if (has_overflowed) work.overflowed.push_back(step.piece);
  finish(step.work);
}

void Launcher::finish(Works::iterator work) {
  std::unique_lock lock(mutex_);
  if (--work->unfinished > 0) return;
  for (const Segment* segment : segments_of(*work)) {
    const auto writer = last_writers_.find(segment->out);
    if (writer != last_writers_.end() && writer->second == work->ends) last_writers_.erase(writer);
  }
  const auto done = std::move(work->done);
  Pieces overflowed = std::move(work->overflowed);
  works_.erase(work);
  lock.unlock();
  std::sort(overflowed.begin(), overflowed.end());  // lanes land in an order of their own
  done(true, std::move(overflowed));
}

void Launcher::give_up() {
  std::unique_lock lock(mutex_);
  closed_ = true;
  waiting_.clear();
  begun_.clear();
  const Works abandoned = std::exchange(works_, {});
  std::vector<std::pair<std::shared_ptr<Circuit>, cuda::Stream>> streams;
  for (const auto& [set, circuit] : circuits_) {
    for (const auto& lane : circuit->lanes) streams.emplace_back(circuit, lane->stream());
  }
  lock.unlock();
  if (!abandoned.empty()) std::this_thread::sleep_for(kTimeToSpreadFailure);
  abort_communicators();
  for (const auto& [circuit, stream] : streams) circuit->setting.device.drain(stream);
  flights_.clear();
  stream_waits_.clear();
  for (const Work& work : abandoned) work.done(false, {});
  lock.lock();
  wound_up_ = true;
  changed_.notify_all();
}

void Launcher::abort_communicators() {
  std::unique_lock lock(mutex_);
  const auto kept = circuits_;
  std::vector<Communicators*> all;
  for (const auto& [set, circuit] : kept) {
    for (Communicators* each : circuit->communicators()) all.push_back(each);
  }
  lock.unlock();
  Communicators::abort(all);
}

bool Launcher::wind_up(Duration patience) {
  std::unique_lock lock(mutex_);
  changed_.notify_all();
  return changed_.wait_for(lock, patience, [this] { return wound_up_; });
}

Launcher::Status Launcher::status() {
  std::unique_lock lock(mutex_);
  if (works_.empty()) return {progress_, false, false, 0};
  const Accepted& oldest = begun_.empty() ? works_.front() : *begun_.front();
  Status status{progress_, true, false, oldest.position};
  const std::vector<Mark> ready = oldest.ready;
  const Device& device = oldest.circuit.setting.device;
  lock.unlock();
  const Device::Scope scope(device);
  status.awaits_caller = !device.has_passed(ready);
  return status;
}

}  // namespace perseus
