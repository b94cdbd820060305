#pragma once

#include <unistd.h>

#include <future>
#include <string>

#include "support/log.h"
#include "support/stopwatch.h"
#include "support/threads.h"

namespace perseus {

// Ends the process unless it is destroyed in time. For calls that cannot be interrupted.
class LastResort {
 public:
  LastResort(Duration limit, std::string last_words)
      : thread_(start_thread("perseus-resort", [limit, words = std::move(last_words),
                                                over = over_.get_future().share()] {
          for (Stopwatch waited; waited.read() < limit;) {
            if (over.wait_for(kWatchInterval) == std::future_status::ready) return;
          }
          log_warning(words);
          flush_log();
          _exit(1);
        })) {}

  ~LastResort() {
    over_.set_value();
    thread_.join();
  }

 private:
  std::promise<void> over_;
  std::thread thread_;
};

}  // namespace perseus
