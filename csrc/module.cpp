// Python bindings. Buffers arrive as addresses; the Python side has checked their sizes.
#include <nanobind/nanobind.h>

#include "quant/driver.h"

namespace nb = nanobind;
using namespace anyshard;

namespace {

template <class T>
T* at(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

template <void (Engine::*Step)(const Encoding&) const>
void encoding_step(const Engine& engine, int64_t n, int64_t k, int bits, int64_t group_blocks,
                   bool zero_point, uintptr_t weights, uintptr_t scales, uintptr_t codes) {
  const Format format{n, ceil_div(k, kBlock), group_blocks, bits, zero_point};
  (engine.*Step)({format, at<float>(weights), k, at<float>(scales), at<uint32_t>(codes)});
}

void multiply(const Engine& engine, int64_t m, int64_t n, int64_t k, int64_t lead, int bits,
              int64_t group_blocks, bool zero_point, uintptr_t x, uintptr_t codes, uintptr_t scales,
              uintptr_t bias, uintptr_t out) {
  const Format format{n, ceil_div(lead + k, kBlock), group_blocks, bits, zero_point};
  engine.multiply({format, at<uint32_t>(codes), at<uint16_t>(scales), at<float>(bias), at<float>(x), m, k,
                   lead, nullptr, at<float>(out)});
}

}  // namespace

NB_MODULE(_native, m) {
  const auto without_gil = nb::call_guard<nb::gil_scoped_release>();
  nb::set_leak_warnings(false);
  nb::class_<Engine>(m, "Engine")
      .def("multiply", multiply, without_gil)
      .def("fit", encoding_step<&Engine::fit>, without_gil)
      .def("encode", encoding_step<&Engine::encode>, without_gil);

  m.def("engines", [](uintptr_t parallel_for) {
    nb::dict engines;
    for (const auto& [name, kernels] : supported_kernels()) {
      engines[name.c_str()] = Engine{kernels, reinterpret_cast<ParallelFor>(parallel_for)};
    }
    return engines;
  });
}
