#include "bindings/monitoring.h"

#include "bindings/call_site.h"
#include "bindings/profiling.h"
#include "bindings/python_errors.h"
#include "bindings/python_thread.h"
#include "monitor/timeline.h"
#include "support/log.h"
#include "support/meter.h"

namespace py = pybind11;

namespace perseus {
namespace {

// The rank that has to report a stall may be the one that is stuck, with the GIL.
constexpr Duration kPatienceForLogger = std::chrono::seconds(1);

bool give_to_logger(const std::string& line) {
  const auto call = [&] { py::module_::import("perseus.log").attr("warning")(decoded(line)); };
  return PythonThread::for_log().run(call, kPatienceForLogger);
}

py::dict read_meter() {
  using namespace py::literals;
  Meter& own = meter();
  const Meter::Times times = own.times();
  return py::dict("steps"_a = own.pace().steps, "bytes_reduced"_a = own.bytes_reduced.load(),
                  "bytes_sent"_a = own.bytes_sent.load(),
                  "bytes_received"_a = own.bytes_received.load(),
                  "seconds_waited"_a = to_seconds(times.waited),
                  "seconds_exposed"_a = to_seconds(times.exposed),
                  "seconds_communicating"_a = to_seconds(times.communicating),
                  "resends"_a = own.resends.load(), "reconnects"_a = own.reconnects.load());
}

}  // namespace

void define_monitoring(py::module_& module) {
  set_log_sink(give_to_logger);
  py::module_::import("atexit").attr("register")(py::cpp_function(PythonThread::close_all));
  module.def("read_meter", read_meter);
  module.def("note_step", [] { return meter().note_step(); });
  module.def("profile_with", profile_with);
  py::class_<Clock::time_point>(module, "Moment").def(py::init(&Clock::now));
  py::class_<Meter::Wait>(module, "Wait").def(py::init([](const std::string& operation) {
    const auto describe = [operation, site = find_call_site()] {
      return Meter::Wait::Subject{operation, site.text()};
    };
    return std::make_unique<Meter::Wait>(describe, false);
  }));
  py::class_<Timeline>(module, "Timeline")
      .def("start",
           [](Timeline& timeline, int fd, std::string job, bool has_all_ranks, bool marks_cycles) {
             timeline.start({fd, std::move(job), has_all_ranks, marks_cycles});
           })
      .def("stop", &Timeline::stop, py::call_guard<py::gil_scoped_release>())
      .def("is_on", &Timeline::is_on)
      .def("end_wait", &Timeline::end_wait)
      .def("end_step", &Timeline::end_step)
      .def("end_backward", [](Timeline& timeline, Clock::time_point since) {
        timeline.activity("backward", since);
      });
}

}  // namespace perseus
