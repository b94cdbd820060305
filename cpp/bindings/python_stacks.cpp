#include "bindings/python_stacks.h"

#include <dlfcn.h>
#include <linux/memfd.h>
#include <pybind11/pybind11.h>
#include <sched.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <map>
#include <sstream>

#include "bindings/call_site.h"
#include "bindings/python_frame.h"
#include "bindings/python_thread.h"
#include "support/descriptor.h"

namespace py = pybind11;

namespace perseus {
namespace {

constexpr Duration kPatienceForGil = std::chrono::milliseconds(500);
constexpr size_t kChildsStackBytes = 256 << 10;
constexpr size_t kMostFrames = 100;

// Python's own dump of its stacks, to stderr. It needs no GIL, and stops at 100 threads.
using Dumper = std::function<void()>;

// Since 3.13 the function is hidden, and only the handler that `faulthandler` installs for a signal
// leads to it. That is second best: after one crash it never dumps again, also for the program.
// No signal is sent, which would cut short the program's sleep.
Dumper find_dumper() {
  using Dump = const char* (*)(int, PyInterpreterState*, PyThreadState*);
  void* const exported = dlsym(RTLD_DEFAULT, "_Py_DumpTracebackThreads");
  if (exported && PY_VERSION_HEX < 0x030D0000) {
    return [dump = reinterpret_cast<Dump>(exported), interpreter = PyInterpreterState_Main()] {
      dump(STDERR_FILENO, interpreter, nullptr);
    };
  }
  for (int number = SIGRTMAX - 1; number > SIGRTMIN; --number) {
    struct sigaction action;
    if (sigaction(number, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) continue;
    py::module_::import("faulthandler").attr("register")(number, STDERR_FILENO);
    sigaction(number, nullptr, &action);
    return [handler = action.sa_handler, number] { handler(number); };
  }
  return [] {};
}

// Frames may be freed while they are read. So a process of its own reads them, which shares the
// memory, and whose crash is not the job's.
std::string dump_in_child(const Dumper& dumper) {
  const Descriptor file = Descriptor::adopt(syscall(SYS_memfd_create, "stacks", MFD_CLOEXEC));
  std::pair task(&dumper, file.get());
  const auto dump = [](void* given) {
    const auto& [own, target] = *static_cast<decltype(task)*>(given);
    for (int fault : {SIGSEGV, SIGBUS, SIGABRT}) signal(fault, _exit);
    if (dup2(target, STDERR_FILENO) >= 0) (*own)();
    return 0;
  };
  std::vector<char> stack(kChildsStackBytes);
  const pid_t child = clone(dump, stack.data() + stack.size(), CLONE_VM | CLONE_VFORK, &task);
  if (child > 0) waitpid(child, nullptr, __WALL);
  std::string text(std::max<off_t>(lseek(file.get(), 0, SEEK_END), 0), '\0');
  text.resize(std::max<ssize_t>(pread(file.get(), text.data(), text.size(), 0), 0));
  return text;
}

// By Python's id of the thread, innermost first.
using Frames = std::map<unsigned long, std::vector<std::string>>;

// A thread has a line with its id in hexadecimal, and then an indented one for each frame.
Frames read_without_gil(const Dumper& dumper) {
  Frames threads;
  unsigned long thread = 0;
  std::istringstream lines(dump_in_child(dumper));
  for (std::string line; std::getline(lines, line);) {
    if (line.rfind("  File ", 0) == 0) {
      threads[thread].push_back(line.substr(2));
    } else if (const size_t at = line.find("hread 0x"); at != std::string::npos) {
      thread = std::strtoul(line.c_str() + at + 6, nullptr, 16);
    }
  }
  return threads;
}

// In the words of that dump. Bytecode could lose the GIL halfway, to a thread that keeps it.
Frames read_with_gil() {
  Frames threads;
  const py::dict innermost =
      py::reinterpret_borrow<py::object>(PySys_GetObject("_current_frames"))();
  for (const auto& [thread, first] : innermost) {
    std::vector<std::string>& frames = threads[thread.cast<unsigned long>()];
    for (PythonFrame frame(py::reinterpret_borrow<py::object>(first));
         frame && frames.size() < kMostFrames; frame = frame.caller()) {
      frames.push_back("File \"" + encoded(frame.file()) + "\", line " +
                       std::to_string(frame.line()) + " in " + encoded(frame.function()));
    }
  }
  return threads;
}

std::vector<Stack> read_stacks(const Dumper& dumper, unsigned long main_thread) {
  Frames threads;
  if (!PythonThread::for_stacks().run([&] { threads = read_with_gil(); }, kPatienceForGil)) {
    threads = read_without_gil(dumper);
  }
  std::vector<Stack> stacks;
  for (const auto& [thread, frames] : threads) {
    const bool is_main = thread == main_thread;
    stacks.insert(
        is_main ? stacks.begin() : stacks.end(),
        Stack{{frames.rbegin(), frames.rend()}, is_main, thread == last_calling_thread()});
  }
  return stacks;
}

}  // namespace

StackSource python_stacks() {
  static auto& dumper = *new Dumper;  // it is set once, under the GIL
  if (!dumper) dumper = find_dumper();
  const auto main_thread =
      py::module_::import("threading").attr("main_thread")().attr("ident").cast<unsigned long>();
  return [main_thread] { return read_stacks(dumper, main_thread); };
}

}  // namespace perseus
