#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "buffer.h"
#include "comm/channel.h"
#include "comm/network.h"
#include "unlocked.h"

namespace anyshard {
namespace {

using namespace nb::literals;

// Lets Ctrl-C end a wait, and the caller's `poll` if there is one.
void check_on_wait(nb::handle poll) {
  nb::gil_scoped_acquire gil;
  if (!gil.is_valid()) return;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
  if (!poll.is_none()) poll();
}

Waiting waiting_with(bool spins, double timeout_seconds, nb::object poll) {
  return {spins, timeout_seconds, [poll] { check_on_wait(poll); }};
}

SumType sum_type(const Buffer& data) {
  switch (data.dtype()) {
    case DType::kFloat32:
      return SumType::kFloat;
    case DType::kFloat64:
      return SumType::kDouble;
    case DType::kBfloat16:
      return SumType::kBfloat16;
    case DType::kInt32:
      return SumType::kInt32;
    case DType::kInt64:
      return SumType::kInt64;
    default:
      data.fail("has a dtype that the channel cannot sum");
  }
}

size_t element_bytes(SumType type) {
  if (type == SumType::kBfloat16) return 2;
  return type == SumType::kDouble || type == SumType::kInt64 ? 8 : 4;
}

void all_reduce(Channel& channel, const char* label, nb::handle tensor) {
  const Buffer data(tensor, "the tensor to sum");
  const SumType type = sum_type(data);
  const std::span<char> bytes = data.writable_bytes(element_bytes(type));
  const Unlocked unlocked;
  channel.all_reduce(label, type, bytes);
}

void all_to_all(Channel& channel, const char* label, nb::handle data_tensor, nb::handle result_tensor,
                const std::vector<Route>& routes) {
  const Buffer data(data_tensor, "the tensor to send"), result(result_tensor, "the tensor to receive");
  const std::span<const char> sent = data.bytes();
  const std::span<char> received = result.writable_bytes();
  const Unlocked unlocked;
  channel.all_to_all(label, sent, received, routes);
}

void all_gather(Network& network, const char* label, nb::handle data_tensor, nb::handle result_tensor,
                const std::vector<int64_t>& counts) {
  const Buffer data(data_tensor, "the tensor to send"), result(result_tensor, "the tensor to receive");
  const std::span<const char> sent = data.bytes();
  const std::span<char> received = result.writable_bytes();
  const Unlocked unlocked;
  network.all_gather(label, sent, counts, received);
}

}  // namespace

void bind_comm(nb::module_& m) {
  nb::class_<Route>(m, "Route")
      .def(nb::init<int64_t, int64_t, int64_t>(), nb::kw_only(), "start"_a, "sent"_a, "received"_a);

  nb::class_<Channel>(m, "Channel")
      .def(
          "__init__",
          [](Channel* self, int fd, int rank, int size, int first_rank, bool spins, double timeout_seconds,
             nb::object poll) {
            new (self) Channel(fd, rank, size, first_rank, waiting_with(spins, timeout_seconds, poll));
          },
          "fd"_a, nb::kw_only(), "rank"_a, "size"_a, "first_rank"_a = 0, "spins"_a, "timeout_seconds"_a,
          "poll"_a = nb::none())
      .def_ro_static("MAX_RANKS", &Channel::kMaxRanks)
      .def_static("file_bytes", &Channel::file_bytes, "size"_a)
      .def_static("create_file", &Channel::create_file, "name"_a)
      .def("has_ended", &Channel::has_ended, "peer"_a)
      .def("all_reduce", all_reduce, "label"_a, "data"_a)
      .def("all_to_all", all_to_all, "label"_a, "data"_a, "result"_a, "routes"_a);

  nb::class_<Host>(m, "Host").def(nb::init<std::string, int, int>(), nb::kw_only(), "name"_a, "ranks"_a, "socket"_a);

  nb::class_<Network>(m, "Network")
      .def(
          "__init__",
          [](Network* self, Channel* local, int rank, std::vector<Host> hosts, bool spins, double timeout_seconds,
             nb::object poll) {
            new (self) Network(rank, std::move(hosts), local, waiting_with(spins, timeout_seconds, poll));
          },
          "local"_a.none(), nb::kw_only(), "rank"_a, "hosts"_a, "spins"_a, "timeout_seconds"_a, "poll"_a = nb::none(),
          nb::keep_alive<1, 2>())
      .def("all_gather", all_gather, "label"_a, "data"_a, "result"_a, "counts"_a);
}

}  // namespace anyshard
