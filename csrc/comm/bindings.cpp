#include <nanobind/stl/vector.h>

#include "../bindings.h"
#include "channel.h"

namespace anyshard {
namespace {

// Lets Ctrl-C end a wait.
void check_signals() {
  nb::gil_scoped_acquire gil;
  if (gil.is_valid() && PyErr_CheckSignals() != 0) throw nb::python_error();
}

}  // namespace

void bind_comm(nb::module_& m) {
  using Sizes = const std::vector<int64_t>&;
  nb::class_<Channel>(m, "Channel")
      .def("__init__", [](Channel* self, int fd, int rank, int size, bool spins,
                          double timeout) { new (self) Channel(fd, rank, size, spins, timeout, check_signals); })
      .def_ro_static("MOST_RANKS", &Channel::kMostRanks)
      .def_static("file_bytes", &Channel::file_bytes)
      .def(
          "all_reduce",
          [](Channel& self, const char* label, int type, uintptr_t data, int64_t count) {
            self.all_reduce(label, static_cast<Summed>(type), at<char>(data), count);
          },
          WithoutGil())
      .def(
          "exchange",
          [](Channel& self, const char* label, uintptr_t data, Sizes starts, Sizes sent, uintptr_t result,
             Sizes received) { self.exchange(label, at<char>(data), starts, sent, at<char>(result), received); },
          WithoutGil());
}

}  // namespace anyshard
