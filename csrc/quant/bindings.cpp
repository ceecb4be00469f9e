#include "../bindings.h"

#include "driver.h"

namespace anyshard {
namespace {

template <void (Engine::*Step)(const Encoding&) const>
void encoding_step(const Engine& engine, int64_t n, int64_t k, int bits, int64_t group_blocks, bool zero_point,
                   uintptr_t weights, uintptr_t scales, uintptr_t codes) {
  const Format format{n, ceil_div(k, kBlock), group_blocks, bits, zero_point};
  (engine.*Step)({format, at<float>(weights), k, at<float>(scales), at<uint32_t>(codes)});
}

void multiply(const Engine& engine, int64_t m, int64_t n, int64_t k, int64_t lead, int bits, int64_t group_blocks,
              bool zero_point, bool is_bfloat16, uintptr_t x, uintptr_t codes, uintptr_t scales, uintptr_t bias,
              uintptr_t out) {
  const Format format{n, ceil_div(lead + k, kBlock), group_blocks, bits, zero_point};
  engine.multiply(Product{format, at<uint32_t>(codes), at<uint16_t>(scales), at<float>(bias), is_bfloat16, at<void>(x),
                          m, k, lead, nullptr, at<void>(out), n});
}

}  // namespace

void bind_quant(nb::module_& m) {
  nb::class_<Engine>(m, "Engine")
      .def("multiply", multiply, WithoutGil())
      .def("fit", encoding_step<&Engine::fit>, WithoutGil())
      .def("encode", encoding_step<&Engine::encode>, WithoutGil());

  m.def("engines", [](uintptr_t parallel_for) {
    nb::dict engines;
    for (const auto& [name, kernels] : supported_kernels()) {
      engines[name.c_str()] = Engine{kernels, reinterpret_cast<ParallelFor>(parallel_for)};
    }
    return engines;
  });
}

}  // namespace anyshard
