#include "bindings/networks.h"

#include <pybind11/stl.h>

#include "bindings/call_python.h"
#include "tcp/tcp_network.h"
#include "transport/mpi_network.h"

namespace py = pybind11;

namespace perseus {
namespace {

// Made with the GIL held. The methods of both classes take it themselves.
class PythonTransport final : public Transport {
 public:
  explicit PythonTransport(py::object adapter)
      : adapter_(std::move(adapter)), buffer_(py::buffer(adapter_.attr("buffer")).request(true)) {}

  ~PythonTransport() override {
    py::gil_scoped_acquire gil;
    std::exchange(buffer_, {});
    adapter_ = {};
  }

  std::byte* buffer() override { return static_cast<std::byte*>(buffer_.ptr); }

  void start(const std::vector<Transfer>& transfers) override {
    call_python([&] {
      py::list list;
      for (const auto& [peer, is_send, offset, bytes] : transfers) {
        list.append(py::make_tuple(peer, is_send, offset, bytes));
      }
      adapter_.attr("start")(list);
    });
  }

  Progress wait(uint64_t count, Duration limit) override {
    return call_python([&] {
      const py::tuple result = adapter_.attr("wait")(count, to_seconds(limit));
      return Progress{result[0].cast<uint64_t>(), result[1].cast<std::string>()};
    });
  }

 private:
  py::object adapter_;
  py::buffer_info buffer_;
};

class PythonNetwork final : public Network {
 public:
  explicit PythonNetwork(py::object adapter) : adapter_(std::move(adapter)) {}

  ~PythonNetwork() override {
    py::gil_scoped_acquire gil;
    adapter_ = {};
  }

  std::unique_ptr<Transport> open(int tag, size_t capacity) override {
    py::gil_scoped_acquire gil;
    return std::make_unique<PythonTransport>(adapter_.attr("open")(tag, capacity));
  }

  void abort() override {
    try {
      call_python([&] { adapter_.attr("abort")(); });
    } catch (const std::exception&) {
      // The job has its cause already, and no wait depends on this.
    }
  }

 private:
  py::object adapter_;
};

using Endpoints = std::vector<std::tuple<std::string, uint16_t, std::string>>;

TcpWiring make_wiring(int rank, std::string secret, std::vector<int> listeners,
                      const std::map<int, Endpoints>& peers, size_t most_sockets) {
  TcpWiring wiring{rank, std::move(secret), std::move(listeners), {}, most_sockets};
  for (const auto& [peer, endpoints] : peers) {
    for (const auto& [address, port, source] : endpoints) {
      wiring.peers[peer].push_back({address, port, source});
    }
  }
  return wiring;
}

std::shared_ptr<Network> over_tcp(TcpWiring wiring) {
  return std::make_shared<TcpNetwork>(std::move(wiring));
}

std::shared_ptr<Network> over_mpi(const std::string& user, MpiNetwork::Communicators communicators,
                                  MpiLibrary::Handle byte_type, int rank, bool has_threads) {
  return std::make_shared<MpiNetwork>(MpiLibrary(user), communicators, byte_type, rank,
                                      has_threads);
}

}  // namespace

std::shared_ptr<Network> network_from(const py::object& network) {
  if (network.is_none()) return nullptr;
  if (py::isinstance<Network>(network)) return network.cast<std::shared_ptr<Network>>();
  return std::make_shared<PythonNetwork>(network);
}

void define_networks(py::module_& module) {
  py::class_<TcpWiring>(module, "TcpWiring").def(py::init(&make_wiring));
  py::class_<Network, std::shared_ptr<Network>>(module, "Network").def("close", &Network::close);
  module.def("tcp_network", over_tcp);
  module.def("mpi_network", over_mpi);
}

}  // namespace perseus
