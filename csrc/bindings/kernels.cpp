#include <dlfcn.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <optional>

#include "checks.h"
#include "packed.h"
#include "unlocked.h"

namespace anyshard {
namespace {

using namespace nb::literals;

// With factors, a zero point stands for a minimum.
Format format_of(int64_t n, int64_t k, int64_t lead, int bits, int64_t group_blocks, bool zero_point,
                 bool has_half_groups, bool has_factors, bool is_wide, bool is_trellis, std::optional<int> level_bits,
                 const std::vector<uint8_t>& table) {
  const Grid plain = zero_point ? Grid::kZeroPoint : Grid::kScale;
  const Form form{.bits = bits,
                  .grid = has_factors ? (zero_point ? Grid::kMinimums : Grid::kFactors) : plain,
                  .span = is_wide ? Span::kWideGroup : (has_half_groups ? Span::kHalfBlock : Span::kBlock),
                  .levels = is_trellis ? Levels::kTrellis : (table.empty() ? Levels::kCodes : Levels::kTable),
                  .level_bits = level_bits.value_or(bits)};
  return make_format(n, k, lead, form, group_blocks, table);
}

void multiply(const KernelSet& kernel_set, const Format& format, nb::handle x_tensor, nb::handle codes_tensor,
              nb::handle scales_tensor, nb::handle bias_tensor, nb::handle out_tensor, nb::handle column_scales_tensor,
              nb::handle column_order_tensor) {
  const Buffer x(x_tensor, "the input"), out(out_tensor, "the output");
  const PackedBuffers packed(codes_tensor, scales_tensor, column_scales_tensor, column_order_tensor);
  std::optional<Buffer> bias;
  if (!bias_tensor.is_none()) bias.emplace(bias_tensor, "the bias");

  const bool is_bfloat16 = x.dtype() == DType::kBfloat16;
  if (!is_bfloat16 && x.dtype() != DType::kFloat32) x.fail("must be float32 or bfloat16");
  if (out.dtype() != x.dtype()) out.fail("must have the input's dtype");
  const int64_t element_bytes = is_bfloat16 ? 2 : 4;
  const std::span<const char> inputs = x.bytes(element_bytes);
  const std::span<char> outputs = out.writable_bytes(element_bytes);
  if (format.n == 0 && outputs.empty()) return;
  const int64_t rows = format.n == 0 ? 0 : std::ssize(outputs) / (format.n * element_bytes);
  if (std::ssize(outputs) != rows * format.n * element_bytes) out.fail("does not have the layer's width");
  if (std::ssize(inputs) != checked_product({rows, format.k, element_bytes})) x.fail("does not fit the output");

  const Matmul matmul{.weight = packed.weight(format),
                      .bias = bias ? bias->floats(format.n) : nullptr,
                      .is_bfloat16 = is_bfloat16,
                      .x = inputs.data(),
                      .m = rows,
                      .out = outputs.data(),
                      .out_stride = format.n};
  const Unlocked unlocked;
  kernel_set.multiply(matmul);
}

// A copy, as another thread could change the tensor once it has been checked.
std::vector<int64_t> checked_indices(const Buffer& buffer, int64_t limit) {
  const std::span<const int64_t> stored = buffer.elements<int64_t>(DType::kInt64);
  std::vector<int64_t> indices(stored.begin(), stored.end());
  for (const int64_t index : indices) {
    if (index < 0 || index >= limit) {
      buffer.fail("holds " + std::to_string(index) + ", and there are " + std::to_string(limit));
    }
  }
  return indices;
}

void multiply_grouped(const KernelSet& kernel_set, const Format& format, nb::handle x_tensor, nb::handle codes_tensor,
                      nb::handle scales_tensor, nb::handle rows_tensor, nb::handle experts_tensor,
                      nb::handle out_tensor, nb::handle column_scales_tensor, nb::handle column_order_tensor) {
  const Buffer x(x_tensor, "the input"), out(out_tensor, "the output");
  const PackedBuffers packed(codes_tensor, scales_tensor, column_scales_tensor, column_order_tensor);
  const std::vector<int64_t> x_shape = x.shape(), codes_shape = packed.codes().shape();
  require(x_shape.size() == 2 && !codes_shape.empty(), "the input must be a matrix, and the codes a stack");
  const int64_t x_rows = x_shape[0], expert_count = codes_shape[0];
  require(is_size(x_rows), "the input has too many rows");
  const std::vector<int64_t> rows = checked_indices(Buffer(rows_tensor, "the list of rows"), x_rows);
  const std::vector<int64_t> experts = checked_indices(Buffer(experts_tensor, "the list of experts"), expert_count);
  require(rows.size() == experts.size(), "there must be one expert for each row");
  const GroupedMatmul product{.weights = packed.weight(format, expert_count),
                              .stored_panels = ceil_div(format.n, kPanel),
                              .x = x.floats(checked_product({x_rows, format.k})),
                              .rows = rows,
                              .experts = experts,
                              .out = out.writable_floats(checked_product({std::ssize(rows), format.n})),
                              .out_stride = format.n};
  const Unlocked unlocked;
  kernel_set.multiply_grouped(product);
}

void multiply_wide(const KernelSet& kernel_set, nb::handle x_tensor, nb::handle weight_tensor, bool is_bfloat16,
                   nb::handle out_tensor) {
  const Buffer x(x_tensor, "the input"), weight(weight_tensor, "the weight"), out(out_tensor, "the output");
  const std::vector<int64_t> x_shape = x.shape(), weight_shape = weight.shape();
  require(x_shape.size() == 2 && weight_shape.size() == 2, "the input and the weight must be matrices");
  const int64_t m = x_shape[0], n = weight_shape[0], k = weight_shape[1];
  require(m > 0 && n > 0 && k > 0, "the input and the weight must not be empty");
  const WideProduct product{.x = x.floats(checked_product({m, k})),
                            .weight = weight.elements<uint16_t>(DType::kInt16, checked_product({n, k})),
                            .is_bfloat16 = is_bfloat16,
                            .m = m,
                            .n = n,
                            .k = k,
                            .out = out.writable_floats(checked_product({m, n}))};
  const Unlocked unlocked;
  kernel_set.multiply_wide(product);
}

void rotate(const KernelSet& kernel_set, const Format& format, nb::handle weights_tensor,
            nb::handle column_scales_tensor) {
  const Buffer weights(weights_tensor, "the weight"),
      column_scales(column_scales_tensor, "the tensor of column scales");
  const int64_t panels = ceil_div(format.n, kPanel), columns = column_scale_count(format);
  const Rotation rotation{.format = format,
                          .weights = weights.writable_floats(checked_product({panels, columns, kPanel})),
                          .column_scales = column_scales.elements<uint16_t>(DType::kInt16, columns)};
  const Unlocked unlocked;
  kernel_set.rotate(rotation);
}

void require_encodable(const Format& format) {
  require(
      format.bits <= 8 && format.span != Span::kHalfBlock && !has_factors(format) && format.levels != Levels::kTable,
      "half groups, factors, tables and long codes can only be packed from given codes");
  require(!is_wide(format) || format.k == format.blocks * kBlock, "wide groups must be filled before they are encoded");
}

template <void (KernelSet::*Step)(const Encoding&) const>
void encoding_step(const KernelSet& kernel_set, const Format& format, nb::handle weights_tensor,
                   nb::handle scales_tensor, nb::handle codes_tensor) {
  require(format.lead == 0, "only a weight with no lead can be quantized");
  require_encodable(format);
  require(Step == &KernelSet::fit || format.levels == Levels::kCodes, "a trellis gets its codes with its scales");
  const Buffer weights(weights_tensor, "the weight");
  const Buffer scales(scales_tensor, "the tensor of scales"), codes(codes_tensor, "the tensor of codes");
  const int64_t count = scale_count(format);
  // `encode` only reads the scales.
  float* own_scales =
      Step == &KernelSet::fit ? scales.writable_floats(count) : const_cast<float*>(scales.floats(count));
  const Encoding encoding{.format = format,
                          .weights = weights.floats(checked_product({ceil_div(format.n, kPanel), format.k, kPanel})),
                          .scales = own_scales,
                          .codes = codes.writable_elements<uint32_t>(DType::kInt32, code_count(format))};
  if (format.k == 0) return;
  const Unlocked unlocked;
  (kernel_set.*Step)(encoding);
}

void pack(const KernelSet& kernel_set, const Format& format, nb::handle quads_tensor, nb::handle codes_tensor) {
  require(format.bits <= 8, "a code to pack must fit a byte");
  const Buffer quads(quads_tensor, "the tensor of quads"), codes(codes_tensor, "the tensor of codes");
  const Packing packing{
      .format = format,
      .quads = quads.elements<uint32_t>(DType::kInt32, checked_product({format.n, format.blocks, kQuads})),
      .codes = codes.writable_elements<uint32_t>(DType::kInt32, code_count(format))};
  const Unlocked unlocked;
  kernel_set.pack(packing);
}

void decode(const KernelSet& kernel_set, const Format& format, nb::handle codes_tensor, nb::handle scales_tensor,
            int64_t first_block, nb::handle out_tensor) {
  const PackedBuffers packed(codes_tensor, scales_tensor, nb::none(), nb::none());
  const Buffer out(out_tensor, "the output");
  const std::vector<int64_t> shape = out.shape();
  require(shape.size() == 2 && shape[0] % kBlock == 0, "the output must have a row for each column of some blocks");
  require(shape[1] >= ceil_div(format.n, kPanel) * kPanel, "the output's rows must hold whole panels");
  const int64_t blocks = shape[0] / kBlock;
  require(0 <= first_block && first_block <= format.blocks - blocks, "the weight does not have those blocks");
  require(first_block % rotated_blocks(format) == 0 &&
              (blocks % rotated_blocks(format) == 0 || first_block + blocks == format.blocks),
          "the blocks must not cut a wide group");
  const Decoding decoding{.weight = packed.weight(format),
                          .first_block = first_block,
                          .blocks = blocks,
                          .out = out.writable_floats(checked_product({shape[0], shape[1]})),
                          .out_stride = shape[1]};
  const Unlocked unlocked;
  kernel_set.decode(decoding);
}

void feed_back(const KernelSet& kernel_set, const Format& format, nb::handle weights_tensor, nb::handle targets_tensor,
               nb::handle shares_tensor, nb::handle costs_tensor, uint8_t trials, nb::handle rounded_tensor,
               nb::handle codes_tensor, nb::handle scales_tensor) {
  require(group_count(format) == 1 && has_shared_zero(format), "error feedback needs one group, with no zero point");
  require_encodable(format);
  const Buffer weights(weights_tensor, "the weight"), targets(targets_tensor, "the tensor of targets");
  const Buffer shares(shares_tensor, "the tensor of shares"), costs(costs_tensor, "the tensor of costs");
  const Buffer rounded(rounded_tensor, "the output"), scales(scales_tensor, "the tensor of scales");
  const Buffer codes(codes_tensor, "the tensor of codes");
  const int64_t channels = ceil_div(format.n, kPanel) * kPanel, count = checked_product({channels, format.k});
  const Feedback feedback{.format = format,
                          .weights = weights.floats(count),
                          .targets = targets.floats(count),
                          .shares = shares.floats(checked_product({format.k, format.k})),
                          .costs = costs.floats(format.k),
                          .trials = trials,
                          .rounded = rounded.writable_floats(count),
                          .codes = codes.writable_elements<uint32_t>(DType::kInt32, count),
                          .scales = scales.writable_floats(channels)};
  const Unlocked unlocked;
  kernel_set.feed_back(feedback);
}

ParallelFor torch_pool(const std::string& libtorch_path) {
  void* libtorch = dlopen(libtorch_path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  void* parallel_for = libtorch ? dlsym(libtorch, "torch_parallel_for") : nullptr;
  if (!parallel_for) throw std::runtime_error("found no torch_parallel_for in " + libtorch_path);
  return reinterpret_cast<ParallelFor>(parallel_for);
}

nb::dict load_kernel_sets(const std::optional<std::string>& libtorch_path) {
  const ParallelFor parallel_for = libtorch_path ? torch_pool(*libtorch_path) : nullptr;
  nb::dict found;
  for (const auto& [name, kernels] : supported_kernels()) found[name.c_str()] = KernelSet{kernels, parallel_for};
  return found;
}

}  // namespace

void bind_kernels(nb::module_& m) {
  nb::class_<Format>(m, "Format")
      .def(nb::new_(&format_of), nb::kw_only(), "n"_a, "k"_a, "lead"_a, "bits"_a, "group_blocks"_a, "zero_point"_a,
           "has_half_groups"_a = false, "has_factors"_a = false, "is_wide"_a = false, "is_trellis"_a = false,
           "level_bits"_a = nb::none(), "table"_a = std::vector<uint8_t>());

  nb::class_<KernelSet>(m, "KernelSet")
      .def("with_threads", &KernelSet::with_threads, "count"_a)
      .def("multiply", multiply, "format"_a, "x"_a, "codes"_a, "scales"_a, "bias"_a.none(), "out"_a,
           "column_scales"_a = nb::none(), "column_order"_a = nb::none())
      .def("multiply_grouped", multiply_grouped, "format"_a, "x"_a, "codes"_a, "scales"_a, "rows"_a, "experts"_a,
           "out"_a, "column_scales"_a = nb::none(), "column_order"_a = nb::none())
      .def("multiply_wide", multiply_wide, "x"_a, "weight"_a, "is_bfloat16"_a, "out"_a)
      .def("rotate", rotate, "format"_a, "weights"_a, "column_scales"_a)
      .def("feed_back", feed_back, "format"_a, nb::kw_only(), "weights"_a, "targets"_a, "shares"_a, "costs"_a,
           "trials"_a, "rounded"_a, "codes"_a, "scales"_a)
      .def("pack", pack, "format"_a, "quads"_a, "codes"_a)
      .def("decode", decode, "format"_a, "codes"_a, "scales"_a, "first_block"_a, "out"_a)
      .def("fit", encoding_step<&KernelSet::fit>, "format"_a, "weights"_a, "scales"_a, "codes"_a)
      .def("encode", encoding_step<&KernelSet::encode>, "format"_a, "weights"_a, "scales"_a, "codes"_a);

  m.def("load_kernel_sets", load_kernel_sets, "libtorch_path"_a = nb::none());
}

}  // namespace anyshard
