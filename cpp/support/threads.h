#pragma once

#include <pthread.h>

#include <csignal>
#include <thread>
#include <utility>

namespace perseus {

// A named thread that leaves the process's signals to the user's threads.
template <typename Body>
std::thread start_thread(const char* name, Body body) {
  return std::thread([name, body = std::move(body)] {
    sigset_t asynchronous;
    sigfillset(&asynchronous);
    for (int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT}) sigdelset(&asynchronous, fault);
    pthread_sigmask(SIG_BLOCK, &asynchronous, nullptr);
    pthread_setname_np(pthread_self(), name);
    body();
  });
}

}  // namespace perseus
