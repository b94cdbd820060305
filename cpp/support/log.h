#pragma once

#include <string>

namespace perseus {

// Does not block, so it may be called with a lock held.
void log_warning(const std::string& text);
// Gives the warnings so far a moment to be written.
void flush_log();

// It is called on a thread of its own. A line that it does not take goes to stderr.
using LogSink = bool (*)(const std::string& line);
void set_log_sink(LogSink sink);

}  // namespace perseus
