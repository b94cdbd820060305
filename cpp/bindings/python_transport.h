#pragma once

#include <pybind11/pybind11.h>

#include <map>

#include "transport/transport.h"

namespace perseus {

// A Transport that calls a Python adapter, as perseus/transport/base.py describes it.
// Created with the GIL held; its methods take the GIL themselves.
class PythonTransport : public Transport {
 public:
  explicit PythonTransport(pybind11::object adapter);
  ~PythonTransport() override;

  std::byte* buffer() override { return static_cast<std::byte*>(buffer_.ptr); }
  size_t capacity() const override { return buffer_.size * buffer_.itemsize; }
  uint64_t start(const std::vector<Transfer>& sends,
                 const std::vector<Transfer>& receives) override;
  void finish(uint64_t exchange) override;
  void abort() override;

 private:
  pybind11::object adapter_;
  pybind11::buffer_info buffer_;
  std::map<uint64_t, pybind11::object> finishers_;
  uint64_t exchanges_ = 0;
};

}  // namespace perseus
