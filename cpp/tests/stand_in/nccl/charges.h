// What a communicator takes of /dev/shm and of its device's memory, as in NCCL 2.28.9.
#pragma once

#include <list>
#include <optional>

#include "tests/stand_in/driver/ledger.h"

namespace stand_in {

// Where there is no room, the members throw the Failure that NCCL reports.
class Charges {
 public:
  Charges(int device, bool crosses_hosts);
  Charges(const Charges&) = delete;

  // Before each collective. The first one connects the ranks, unless the init has.
  void warm_up();

 private:
  // A file in /dev/shm that has no name, so that it goes with the process.
  class SharedFile {
   public:
    explicit SharedFile(int device);
    SharedFile(const SharedFile&) = delete;
    ~SharedFile();

   private:
    const int file_;
    const Alive counted_;
  };

  void take_device_memory(long bytes);

  const int device_;
  const bool connects_at_init_;
  std::list<Alive> device_memory_;
  std::optional<SharedFile> proxy_;
  std::optional<Alive> cold_;
};

}  // namespace stand_in
