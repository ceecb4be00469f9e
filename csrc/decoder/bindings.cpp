#include "../bindings.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "layer.h"

namespace anyshard {

void bind_decoder(nb::module_& m) {
  using Address = uintptr_t;
  using OptionalNorm = std::optional<Norm>;
  using Strided = std::array<int64_t, 4>;  // an address and three strides

  nb::class_<Norm>(m, "Norm").def(
      "__init__", [](Norm* self, Address weight, Address bias, float epsilon, float offset, bool is_centred) {
        new (self) Norm{at<float>(weight), at<float>(bias), epsilon, offset, is_centred};
      });

  nb::class_<Projection>(m, "Projection")
      .def(nb::init<>())
      .def("add_layer",
           [](Projection& self, int64_t n, int64_t k, int64_t lead, int bits, int64_t group_blocks, bool zero_point,
              Address codes, Address scales) {
             const Format format{n, ceil_div(lead + k, kBlock), group_blocks, bits, zero_point};
             self.products.push_back({format, at<uint32_t>(codes), at<uint16_t>(scales), nullptr, false, nullptr, 0, k,
                                      lead, nullptr, nullptr, n});
           })
      .def("add_bias",
           [](Projection& self, Address bias, int64_t count) { self.biases.emplace_back(at<float>(bias), count); });

  nb::class_<DecoderLayer>(m, "DecoderLayer")
      .def("__init__",
           [](DecoderLayer* self, Engine engine, std::array<int64_t, 6> sizes, float scaling, float softcap,
              bool is_silu, bool is_gated, std::vector<Projection> p, std::vector<OptionalNorm> norms) {
             const auto [hidden, head_width, heads, kv_heads, group, first] = sizes;
             new (self) DecoderLayer{engine,
                                     hidden,
                                     head_width,
                                     heads,
                                     kv_heads,
                                     group,
                                     first,
                                     scaling,
                                     softcap,
                                     is_silu,
                                     is_gated,
                                     p.at(0),
                                     p.at(1),
                                     p.at(2),
                                     p.at(3),
                                     norms.at(0).value(),
                                     norms.at(1).value(),
                                     norms.at(2),
                                     norms.at(3),
                                     norms.at(4),
                                     norms.at(5)};
           })
      .def(
          "project",
          [](const DecoderLayer& self, int64_t rows, Address x, Address cos, Address sin, int64_t stride,
             int64_t rotated, Address projected) {
            self.project(rows, at<float>(x), at<float>(cos), at<float>(sin), stride, rotated, at<float>(projected));
          },
          WithoutGil())
      .def(
          "attend",
          [](const DecoderLayer& self, int64_t rows, Address projected, Strided keys, Strided values, int64_t tokens,
             bool appends, Address allowed, Address added, int64_t mask_stride, Address attended) {
            const auto cached = [](const Strided& s) { return Cached{at<float>(s[0]), s[1], s[2], s[3]}; };
            self.attend(rows, at<float>(projected), cached(keys), cached(values), tokens, appends, at<bool>(allowed),
                        at<float>(added), mask_stride, at<float>(attended));
          },
          WithoutGil())
      .def(
          "feed_forward",
          [](const DecoderLayer& self, int64_t rows, Address x, Address attended, Address out) {
            self.feed_forward(rows, at<float>(x), at<float>(attended), at<float>(out));
          },
          WithoutGil())
      .def("finish", [](const DecoderLayer& self, int64_t rows, Address residual, Address out) {
        self.finish(rows, at<float>(residual), at<float>(out));
      });
}

}  // namespace anyshard
