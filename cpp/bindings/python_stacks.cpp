#include "bindings/python_stacks.h"

#include <linux/memfd.h>
#include <pybind11/pybind11.h>
#include <sched.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <sstream>

#include "bindings/call_site.h"
#include "bindings/python_thread.h"
#include "support/descriptor.h"

namespace py = pybind11;

namespace perseus {
namespace {

constexpr Duration kPatienceForGil = std::chrono::milliseconds(500);
constexpr size_t kChildsStackBytes = 256 << 10;

// Python's one way to read its stacks without the GIL is the handler that `faulthandler` installs
// for a signal. It writes to stderr. No signal is sent: that would cut short the program's sleep.
struct Dumper {
  int signal = 0;
  void (*handler)(int) = nullptr;
};

Dumper register_dumper() {
  for (int number = SIGRTMAX - 1; number > SIGRTMIN; --number) {
    struct sigaction action;
    if (sigaction(number, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) continue;
    py::module_::import("faulthandler").attr("register")(number, STDERR_FILENO);
    sigaction(number, nullptr, &action);
    return {number, action.sa_handler};
  }
  return {};
}

// Frames may be freed while they are read. So a process of its own reads them, which shares the
// memory, and whose crash is not the job's.
void dump_without_gil(const Dumper& dumper, int fd) {
  if (!dumper.handler) return;
  std::pair task(dumper, fd);
  const auto dump = [](void* given) {
    const auto& [own, target] = *static_cast<std::pair<Dumper, int>*>(given);
    for (int fault : {SIGSEGV, SIGBUS, SIGABRT}) signal(fault, _exit);
    if (dup2(target, STDERR_FILENO) >= 0) own.handler(own.signal);
    return 0;
  };
  std::vector<char> stack(kChildsStackBytes);
  const pid_t child = clone(dump, stack.data() + stack.size(), CLONE_VM | CLONE_VFORK, &task);
  if (child > 0) waitpid(child, nullptr, __WALL);
}

std::string dump(const Dumper& dumper) {
  const Descriptor file = Descriptor::adopt(syscall(SYS_memfd_create, "stacks", MFD_CLOEXEC));
  const int fd = file.get();
  if (fd < 0) return "";
  const auto with_gil = [fd] { py::module_::import("faulthandler").attr("dump_traceback")(fd); };
  if (!python_thread().run(with_gil, kPatienceForGil)) dump_without_gil(dumper, fd);
  std::string text(std::max<off_t>(lseek(fd, 0, SEEK_END), 0), '\0');
  text.resize(std::max<ssize_t>(pread(fd, text.data(), text.size(), 0), 0));
  return text;
}

// A thread has a line with its id in hexadecimal, and then an indented one for each frame.
std::vector<Stack> parse(const std::string& text, unsigned long main_thread) {
  std::vector<Stack> stacks;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    if (line.rfind("  File ", 0) == 0 && !stacks.empty()) {
      stacks.back().frames.insert(stacks.back().frames.begin(), line.substr(2));
    } else if (const size_t at = line.find("hread 0x"); at != std::string::npos) {
      const unsigned long thread = std::strtoul(line.c_str() + at + 6, nullptr, 16);
      stacks.push_back({{}, thread == main_thread, thread == last_calling_thread()});
    }
  }
  const auto is_empty = [](const Stack& stack) { return stack.frames.empty(); };
  stacks.erase(std::remove_if(stacks.begin(), stacks.end(), is_empty), stacks.end());
  std::stable_partition(stacks.begin(), stacks.end(), [](const Stack& one) { return one.is_main; });
  return stacks;
}

}  // namespace

StackSource python_stacks() {
  static Dumper registered;  // guarded by the GIL
  if (!registered.handler) registered = register_dumper();
  const auto main_thread =
      py::module_::import("threading").attr("main_thread")().attr("ident").cast<unsigned long>();
  return [dumper = registered, main_thread] { return parse(dump(dumper), main_thread); };
}

}  // namespace perseus
