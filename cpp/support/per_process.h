#pragma once

#include <pthread.h>

namespace perseus {

// The process's one T. It is never destroyed, since threads may outlive static destructors. A
// forked child gets a new one, since the threads that held its locks are not there.
template <typename T>
T& per_process() {
  static T* instance = [] {
    pthread_atfork(nullptr, nullptr, [] { instance = new T; });
    return new T;
  }();
  return *instance;
}

}  // namespace perseus
