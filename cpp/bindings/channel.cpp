#include "bindings/channel.h"

#include <algorithm>
#include <numeric>

#include "bindings/call_python.h"
#include "bindings/python_frame.h"

namespace py = pybind11;

namespace perseus {
namespace {

using Address = uintptr_t;
using Shape = std::vector<int64_t>;
using Counts = std::vector<size_t>;
using Noises = std::vector<block::Noise>;  // for each segment; or none

std::byte* pointer(Address address) { return reinterpret_cast<std::byte*>(address); }

Request request_for(Kind kind, std::string name, std::string type_name = {}, Shape shape = {}) {
  Request request;
  request.kind = kind;
  request.name = std::move(name);
  request.type_name = std::move(type_name);
  request.shape = std::move(shape);
  return request;
}

// What reductions with the same arguments share, so that Python converts it once.
Request make_reduction(std::string type_name, DType type, ReduceOp op, bool average, Adasum adasum,
                       double prescale, double postscale, Compress compress, DType compressed_type,
                       double compression_scale, int block_bits, bool check_finite,
                       std::optional<int> lanes, bool has_short_pieces, bool is_gradient,
                       bool is_native) {
  Request request = request_for(Kind::Allreduce, {}, std::move(type_name));
  request.type = type;
  request.op = op;
  request.average = average;
  request.adasum = adasum;
  request.prescale = prescale;
  request.postscale = postscale;
  request.compress = compress;
  request.compressed_type = compressed_type;
  request.compression_scale = compression_scale;
  request.block_bits = block_bits;
  request.check_finite = check_finite;
  request.lanes = lanes.value_or(kAllLanes);
  request.has_short_pieces = has_short_pieces;
  request.is_gradient = is_gradient;
  request.is_native = is_native;
  return request;
}

auto submit_allreduce(Channel& channel, Request request, std::string name, Shape shape, Address in,
                      Address out, size_t count, Place place, py::object owners, bool wait) {
  request.name = std::move(name);
  request.shape = std::move(shape);
  request.segments = {{pointer(in), pointer(out), count}};
  return channel.submit(std::move(request), std::move(place), std::move(owners), wait);
}

auto submit_vote(Channel& channel, Request request, std::string name, py::bytearray data) {
  auto* const bytes = reinterpret_cast<std::byte*>(PyByteArray_AS_STRING(data.ptr()));
  request.name = std::move(name);
  request.set = channel.set;
  request.is_vote = true;
  request.shape = {static_cast<int64_t>(data.size())};
  request.segments = {{bytes, bytes, data.size()}};
  return channel.rank->submit_to_await(std::move(request), std::move(data), channel.limit);
}

void name_parameters(Channel& channel, Request& request, py::handle names) {
  if (!channel.rank->engine().timeline().is_on()) return;
  for (const py::handle name : names) {
    request.parameters.push_back(encoded(name));
  }
}

auto submit_bucket(Channel& channel, Request request, std::string name,
                   const std::vector<Address>& in, const std::vector<Address>& out,
                   const Counts& counts, const Noises& noises, Place place, py::object owners,
                   bool in_order, py::handle parameters) {
  request.name = std::move(name);
  name_parameters(channel, request, parameters);
  request.shape = {0};
  for (size_t i = 0; i < in.size(); ++i) {
    request.segments.push_back(
        {pointer(in[i]), pointer(out.at(i)), counts.at(i), noises.empty() ? 0 : noises.at(i)});
    request.shape[0] += static_cast<int64_t>(counts[i]);
  }
  if (!in_order)
    return channel.submit(std::move(request), std::move(place), std::move(owners), false);
  request.set = channel.set;
  request.gpu = gpu_of(std::move(place));
  return channel.rank->submit_in_order(std::move(request), std::move(owners), channel.limit);
}

auto submit_reducescatter(Channel& channel, Request request, std::string name, Shape shape,
                          Address in, Address out, const Counts& counts, size_t own,
                          block::Noise noise, Place place, py::object owners, bool wait,
                          py::handle parameters) {
  request.kind = Kind::ReduceScatter;
  name_parameters(channel, request, parameters);
  request.name = std::move(name);
  request.shape = std::move(shape);
  for (size_t count : counts) {
    request.segments.push_back({pointer(in), nullptr, count, noise});
    noise += count;
    in += count * size_of(request.type);
  }
  request.segments.at(own).out = pointer(out);
  return channel.submit(std::move(request), std::move(place), std::move(owners), wait);
}

auto submit_broadcast(Channel& channel, std::string name, std::string type_name, Shape shape,
                      Address data, size_t bytes, int root, Place place, py::object owners,
                      bool wait) {
  Request request =
      request_for(Kind::Broadcast, std::move(name), std::move(type_name), std::move(shape));
  request.segments = {{nullptr, pointer(data), bytes}};
  request.root = root;
  return channel.submit(std::move(request), std::move(place), std::move(owners), wait);
}

// `output` is borrowed, as a request may be destroyed without the GIL. The handle keeps it alive.
void set_rows(Request& request, Address data, size_t row_bytes, py::handle output) {
  request.segments = {{pointer(data)}};
  request.row_bytes = row_bytes;
  if (output.attr("host_storage").is_none()) {
    request.allocate = [output](const std::vector<uint64_t>& rows) {
      return call_python([&] { return pointer(output.attr("allocate")(rows).cast<Address>()); });
    };
    return;
  }
  request.allocate = [output, row_bytes](const std::vector<uint64_t>& rows) {
    return call_built_ins([&] {
      output.attr("rows") = rows;
      const py::object storage = output.attr("host_storage");
      storage.attr("resize_")(std::reduce(rows.begin(), rows.end()) * row_bytes);
      return pointer(storage.attr("data_ptr")().cast<Address>());
    });
  };
}

auto submit_allgather(Channel& channel, std::string name, std::string type_name, Shape shape,
                      Address data, size_t row_bytes, bool ragged, bool skips_joined, Place place,
                      py::object owners, bool wait) {
  Request request =
      request_for(Kind::Allgather, std::move(name), std::move(type_name), std::move(shape));
  set_rows(request, data, row_bytes, owners);
  request.ragged = ragged;
  request.skips_joined = skips_joined;
  return channel.submit(std::move(request), std::move(place), std::move(owners), wait);
}

auto submit_alltoall(Channel& channel, std::string name, std::string type_name, Shape shape,
                     Address data, size_t row_bytes, std::vector<uint64_t> splits, Place place,
                     py::object owners, bool wait) {
  Request request =
      request_for(Kind::Alltoall, std::move(name), std::move(type_name), std::move(shape));
  set_rows(request, data, row_bytes, owners);
  request.splits = std::move(splits);
  return channel.submit(std::move(request), std::move(place), std::move(owners), wait);
}

// For an output that the caller has brought, with room for so many elements from each rank.
void set_output(Request& request, Address in, Address out, size_t element_bytes,
                std::vector<uint64_t> room) {
  request.segments = {{pointer(in)}};
  request.row_bytes = element_bytes;
  request.allocate = [out, room = std::move(room)](const std::vector<uint64_t>& counts) {
    const auto [sent, expected] = std::mismatch(counts.begin(), counts.end(), room.begin());
    if (sent == counts.end()) return pointer(out);
    throw std::invalid_argument("rank " + std::to_string(sent - counts.begin()) +
                                " of the group sent it " + std::to_string(*sent) +
                                " elements, where its output has room for " +
                                std::to_string(*expected));
  };
}

auto submit_allgather_into(Channel& channel, std::string type_name, size_t element_bytes,
                           Address in, int64_t count, Address out, std::vector<uint64_t> room,
                           Place place, py::object owners, bool wait) {
  Request request = request_for(Kind::Allgather, {}, std::move(type_name), {count});
  // If all send alike, negotiation has compared the counts and they need not travel.
  request.ragged = room != std::vector<uint64_t>(room.size(), count);
  if (!request.ragged) {
    element_bytes *= count;
    room.assign(room.size(), 1);
    request.has_output = true;
  }
  set_output(request, in, out, element_bytes, std::move(room));
  return channel.submit(std::move(request), std::move(place), std::move(owners), wait);
}

auto submit_alltoall_into(Channel& channel, std::string type_name, size_t element_bytes, Address in,
                          std::vector<uint64_t> splits, Address out, std::vector<uint64_t> room,
                          Place place, py::object owners, bool wait) {
  const auto count = static_cast<int64_t>(std::reduce(splits.begin(), splits.end()));
  Request request = request_for(Kind::Alltoall, {}, std::move(type_name), {count});
  set_output(request, in, out, element_bytes, std::move(room));
  request.splits = std::move(splits);
  return channel.submit(std::move(request), std::move(place), std::move(owners), wait);
}

auto submit_group(Channel& channel, Kind kind, std::string name, Channel& collector, bool wait) {
  Request request = request_for(kind, std::move(name));
  request.is_group = true;
  request.members = std::move(collector.members);
  return channel.submit(std::move(request), {}, collector.owners_of_members, wait);
}

auto submit_barrier(Channel& channel, std::string name, bool wait) {
  return channel.submit(request_for(Kind::Barrier, std::move(name)), {}, py::none(), wait);
}

// A group is refused as a whole.
void refuse(Channel& channel, Kind kind, std::string name, std::string reason) {
  Request request = request_for(kind, std::move(name));
  request.set = channel.set;
  request.refusal = std::move(reason);
  if (!channel.collects) channel.rank->refuse(std::move(request));
}

// The indices of the segments whose input, or output, was not finite.
Counts not_finite(const Handle& handle, bool Segment::* is_finite) {
  Counts indices;
  const auto& segments = handle.operation().request.segments;
  for (size_t i = 0; handle.is_finished() && i < segments.size(); ++i) {
    if (!(segments[i].*is_finite)) indices.push_back(i);
  }
  return indices;
}

}  // namespace

void define_channel(py::module_& module) {
  using py::arg;
  py::class_<Request>(module, "Reduction")
      .def(py::init(&make_reduction), arg("type_name"), arg("type"), arg("op"), arg("average"),
           arg("adasum"), arg("prescale"), arg("postscale"), arg("compress"),
           arg("compressed_type"), arg("compression_scale"), arg("block_bits"), arg("check_finite"),
           arg("lanes"), arg("has_short_pieces"), arg("is_gradient"), arg("is_native"));
  py::class_<Handle>(module, "Handle")
      .def("is_finished", &Handle::is_finished)
      .def("is_done", &Handle::is_done)
      .def("is_withdrawn", &Handle::is_withdrawn)
      .def("wait", &Handle::wait, arg("give_way") = 0, arg("seconds") = -1.0,
           arg("is_passive") = false)
      .def("order", &Handle::order, arg("current_stream"), arg("own_streams_too") = false,
           arg("is_passive") = false)
      .def("record", &Handle::record)
      .def("has_overflowed", &Handle::has_overflowed)
      .def("resend", &Handle::resend)
      .def("withdraw", &Handle::withdraw)
      .def("inputs_not_finite",
           [](const Handle& handle) { return not_finite(handle, &Segment::in_is_finite); })
      .def("outputs_not_finite",
           [](const Handle& handle) { return not_finite(handle, &Segment::out_is_finite); });
  py::class_<Channel>(module, "Channel")
      .def(py::init<std::shared_ptr<Rank>, uint32_t>())
      .def("collector", [](const Channel& c) { return Channel{c.rank, c.set, true}; })
      .def("limit_waits", [](Channel& c, double seconds) { c.limit = from_seconds(seconds); })
      .def("gpu_lanes", [](Channel& c) { return c.rank->engine().gpu_lanes(c.set); })
      .def("allreduce", submit_allreduce)
      .def("vote", submit_vote)
      .def("allreduce_bucket", submit_bucket)
      .def("reducescatter", submit_reducescatter)
      .def("broadcast", submit_broadcast)
      .def("allgather", submit_allgather)
      .def("alltoall", submit_alltoall)
      .def("allgather_into", submit_allgather_into)
      .def("alltoall_into", submit_alltoall_into)
      .def("group", submit_group)
      .def("barrier", submit_barrier, arg("name"), arg("wait") = true)
      .def("refuse", refuse);
}

}  // namespace perseus
