#include "gpu/launcher.h"

#include <sys/prctl.h>

#include "support/napper.h"
#include "support/threads.h"

namespace perseus {
namespace {

// With a second piece queued behind the first, a lane does not idle while the host notices.
constexpr size_t kFlightsInLane = 2;

// An aborted collective may hand its peers rubbish, so they get this long to hear of the failure.
constexpr Duration kTimeToSpreadFailure = std::chrono::milliseconds(250);

std::vector<Piece> pieces_of(const Collective& collective, size_t capacity) {
  if (collective.kind != Kind::Allgather) return cut_into_pieces(collective.payload, capacity);
  const auto has_data = [](const Segment& block) { return block.count > 0; };
  return std::vector<Piece>(
      std::any_of(collective.blocks.begin(), collective.blocks.end(), has_data) ? 1 : 0);
}

}  // namespace

Launcher::Launcher(LaneSetting setting, int lanes, size_t buffer_bytes, const Health& health,
                   const GpuHooks& hooks)
    : setting_(std::move(setting)), health_(health), hooks_(hooks) {
  for (int lane = 0; lane < lanes; ++lane) {
    tracks_.push_back({GpuLane(setting_, lane, buffer_bytes), {}});
    for (size_t i = 0; i < kFlightsInLane; ++i) {
      tracks_.back().packers.emplace_back(setting_.device, setting_.module);
    }
  }
}

void Launcher::start(std::shared_ptr<Communicators> communicators) {
  setting_.communicators = std::move(communicators);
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
  if (thread_.joinable()) thread_.join();
}

bool Launcher::push(Collective collective, std::vector<Mark> ready, Done done) {
  std::vector<Piece> pieces = pieces_of(collective, tracks_[0].lane.capacity(collective));
  std::lock_guard lock(mutex_);
  if (closed_) return false;
  progress_ += works_.empty();
  const auto work = works_.insert(
      works_.end(), {std::move(collective), std::move(ready), std::move(done), std::move(pieces)});
  for (const Segment* segment : work->collective.payload.segments()) {
    work->follows_all |= outputs_.count(segment->out) > 0;
    outputs_.insert(segment->out);
  }
  // Empty work takes a step too, so that `done` is always called by the launching thread.
  work->unfinished = std::max<size_t>(work->pieces.size(), 1);
  for (size_t piece = 0; piece < work->unfinished; ++piece) waiting_.push_back({work, piece});
  changed_.notify_all();
  return true;
}

void Launcher::serve() {
  const Device::Scope scope(setting_.device);
  for (Napper napper;;) {
    health_.check();
    const bool launched = launch_next();
    if (land_finished() || launched) {
      napper = {};
      continue;
    }
    const bool is_flying = std::any_of(tracks_.begin(), tracks_.end(),
                                       [](const Track& track) { return !track.flights.empty(); });
    std::unique_lock lock(mutex_);
    if (closed_) return;
    if (!is_flying) {
      changed_.wait(lock, [this] { return !waiting_.empty() || closed_ || health_.failed(); });
    } else if (const Duration pause = napper.pause(); pause > Duration::zero()) {
      changed_.wait_for(lock, pause);
    } else {
      lock.unlock();
      std::this_thread::yield();
    }
  }
}

bool Launcher::launch_next() {
  std::unique_lock lock(mutex_);
  if (waiting_.empty()) return false;
  const Step step = waiting_.front();
  const Work& work = *step.work;
  const bool needs_lane_0 = setting_.route.two_level && work.collective.kind != Kind::Allreduce;
  Track& track = tracks_[needs_lane_0 ? 0 : launches_ % tracks_.size()];
  if (track.flights.size() == kFlightsInLane) return false;
  waiting_.pop_front();
  if (!work.pieces.empty()) begun_.emplace(launches_, step.work);
  lock.unlock();
  if (work.pieces.empty()) {
    finish(step.work);
    return true;
  }

  const cuda::Stream stream = track.lane.stream();
  for (const Track& other : tracks_) {
    if (!work.follows_all || other.flights.empty()) continue;
    setting_.device.make_wait(stream, other.flights.back().end);
  }
  Packer& packer = track.packers[track.launches++ % kFlightsInLane];
  track.lane.enqueue(work.collective, work.pieces[step.piece], compression_for(step), packer,
                     work.ready);
  track.flights.push_back({step, launches_++, &packer, setting_.device.mark(stream)});
  return true;
}

Compress Launcher::compression_for(const Step& step) {
  const Collective& collective = step.work->collective;
  Compress where = collective.compress;
  if (where == Compress::OutsideSharedMemory) where = Compress::Everywhere;
  if (where == Compress::BetweenHosts && !setting_.route.two_level) {
    where = setting_.topology.host_count() > 1 ? Compress::Everywhere : Compress::Nowhere;
  }
  if (where == Compress::Nowhere) return where;
  const Backoff::Key key{collective.reduction.identity, step.piece};
  if (step.is_resend) backoff_.note_overflow(key);
  return !step.is_resend && backoff_.should_compress(key) ? where : Compress::Nowhere;
}

bool Launcher::land_finished() {
  bool landed = false;
  for (size_t lane = 0; lane < tracks_.size(); ++lane) {
    std::deque<Flight>& flights = tracks_[lane].flights;
    if (flights.empty()) continue;
    const bool has_ended = setting_.device.has_passed(flights.front().end);
    // After the query, because a collective also ends when it fails or is aborted.
    if (setting_.communicators) setting_.communicators->check(lane);
    health_.check();
    if (!has_ended) continue;
    land(flights.front());
    flights.pop_front();
    landed = true;
  }
  return landed;
}

// All ranks see the same overflow, but each at a moment of its own. Agreement gives the second
// attempt its place among the launches.
void Launcher::land(const Flight& flight) {
  {
    std::lock_guard lock(mutex_);
    begun_.erase(flight.number);
    ++progress_;
  }
  const Step step = flight.step;
  const Piece& piece = step.work->pieces[step.piece];
  if (!piece.parts.empty() && flight.packer->has_overflowed()) {
    return hooks_.agree(flight.number, [this, step] {
      std::lock_guard lock(mutex_);
      if (!closed_) waiting_.push_back({step.work, step.piece, true});
      changed_.notify_all();
    });
  }
  flight.packer->report_to_segments(piece);
  finish(step.work);
}

void Launcher::finish(Works::iterator work) {
  std::unique_lock lock(mutex_);
  if (--work->unfinished > 0) return;
  for (const Segment* segment : work->collective.payload.segments()) {
    outputs_.erase(outputs_.find(segment->out));
  }
  const Done done = std::move(work->done);
  works_.erase(work);
  lock.unlock();
  done(true);
}

void Launcher::give_up() {
  std::unique_lock lock(mutex_);
  closed_ = true;
  waiting_.clear();
  begun_.clear();
  const Works abandoned = std::exchange(works_, {});
  lock.unlock();
  if (!abandoned.empty()) std::this_thread::sleep_for(kTimeToSpreadFailure);
  abort_communicators();
  for (const Track& track : tracks_) setting_.device.drain(track.lane.stream());
  for (const Work& work : abandoned) work.done(false);
  lock.lock();
  wound_up_ = true;
  changed_.notify_all();
}

void Launcher::abort_communicators() {
  if (setting_.communicators) setting_.communicators->abort();
}

bool Launcher::wind_up(Duration patience) {
  std::unique_lock lock(mutex_);
  changed_.notify_all();
  return changed_.wait_for(lock, patience, [this] { return wound_up_; });
}

Launcher::Status Launcher::status() {
  std::unique_lock lock(mutex_);
  if (works_.empty()) return {progress_, false, false};
  const uint64_t progress = progress_;
  const std::vector<Mark> ready = (begun_.empty() ? works_.front() : *begun_.begin()->second).ready;
  lock.unlock();
  const Device::Scope scope(setting_.device);
  return {progress, true, !setting_.device.has_passed(ready)};
}

}  // namespace perseus
