#include "bindings/python_thread.h"

#include <pybind11/pybind11.h>

#include <array>
#include <system_error>

#include "support/per_process.h"
#include "support/threads.h"

namespace py = pybind11;

namespace perseus {
namespace {

constexpr Duration kLongestIdle = std::chrono::milliseconds(200);
constexpr Duration kLongestClosing = std::chrono::seconds(2);

auto& python_threads() { return per_process<std::array<PythonThread, 3>>(); }

}  // namespace

PythonThread& PythonThread::for_log() { return python_threads()[0]; }
PythonThread& PythonThread::for_stacks() { return python_threads()[1]; }
PythonThread& PythonThread::for_profile() { return python_threads()[2]; }

void PythonThread::close_all() {
  const py::gil_scoped_release no_gil;
  for (PythonThread& each : python_threads()) each.close();
}

// Null if no thread can make the call.
std::shared_ptr<PythonThread::Errand> PythonThread::enqueue(Call call) {
  if (is_closed_) return nullptr;
  try {
    if (!has_thread_) start_thread("perseus-python", [this] { serve(); }).detach();
  } catch (const std::system_error&) {
    return nullptr;
  }
  has_thread_ = true;
  changed_.notify_all();
  return queue_.emplace_back(std::make_shared<Errand>(Errand{std::move(call)}));
}

void PythonThread::post(Call call) {
  Lock lock(mutex_);
  enqueue(std::move(call));
}

bool PythonThread::run(Call call, Duration patience) {
  Lock lock(mutex_);
  const auto errand = enqueue(std::move(call));
  if (!errand) return false;
  if (!changed_.wait_for(lock, patience, [&] { return errand->stage != Stage::Queued; })) {
    queue_.remove(errand);
    return false;
  }
  changed_.wait(lock, [&] { return errand->stage == Stage::Over; });
  return true;
}

void PythonThread::serve() {
  Lock lock(mutex_);
  const auto is_called = [this] { return is_closed_ || !queue_.empty(); };
  while (changed_.wait_for(lock, kLongestIdle, is_called) && !is_closed_) {
    lock.unlock();
    run_first();
    lock.lock();
  }
  has_thread_ = false;
  changed_.notify_all();
}

void PythonThread::run_first() {
  const py::gil_scoped_acquire gil;
  Lock lock(mutex_);
  if (queue_.empty()) return;
  const auto errand = queue_.front();
  queue_.pop_front();
  errand->stage = Stage::Running;
  lock.unlock();
  try {
    errand->call();
  } catch (py::error_already_set& error) {
    error.discard_as_unraisable("a call from Perseus's core");
  } catch (const std::exception&) {
    // Out of memory. Nothing that is called here is needed for the job.
  }
  lock.lock();
  errand->stage = Stage::Over;
  changed_.notify_all();
}

void PythonThread::close() {
  Lock lock(mutex_);
  is_closed_ = true;
  changed_.notify_all();
  changed_.wait_for(lock, kLongestClosing, [this] { return !has_thread_; });
}

}  // namespace perseus
