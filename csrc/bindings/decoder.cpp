#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "checks.h"
#include "decoder/layer.h"
#include "packed.h"

namespace anyshard {
namespace {

using namespace nb::literals;

// A struct that points into tensors, together with the buffers of those tensors.
template <class Part>
struct Owning {
  Part part;
  std::vector<Buffer> buffers;
};

using Linears = std::vector<Owning<Linear>>;
using OptionalNorm = std::optional<Owning<Norm>>;
using OptionalRouter = std::optional<Owning<Router>>;

// The buffers of the weights that one step reads.
struct StepWeights {
  std::vector<Buffer> buffers;

  template <class Part>
  void add(const Owning<Part>& part) {
    buffers.insert(buffers.end(), part.buffers.begin(), part.buffers.end());
  }
  template <class Part>
  void add(const std::optional<Part>& part) {
    if (part) add(*part);
  }
  void add(const Linears& linears) {
    for (const auto& linear : linears) add(linear);
  }
  void require_unmoved() const {
    for (const Buffer& buffer : buffers) buffer.require_unmoved();
  }
};

template <class... Parts>
StepWeights weights_of(const Parts&... parts) {
  StepWeights weights;
  (weights.add(parts), ...);
  return weights;
}

// Python code runs between the steps and may free any storage, so each step first checks its own weights.
struct Layer {
  DecoderLayer layer;
  StepWeights project, attend, feed_forward, finish;
};

Owning<Norm> make_norm(nb::handle weight, nb::handle bias, float epsilon, float weight_offset, bool subtracts_mean) {
  std::vector<Buffer> buffers{Buffer(weight, "a norm's weight")};
  Norm norm{buffers[0].floats(), nullptr, epsilon, weight_offset, subtracts_mean};
  if (!bias.is_none()) norm.bias = buffers.emplace_back(bias, "a norm's bias").floats(norm.weight.size());
  return {norm, std::move(buffers)};
}

Owning<Linear> make_linear(const Format& format, nb::handle codes, nb::handle scales, nb::handle column_scales,
                           nb::list bias, int64_t stacked) {
  PackedBuffers packed(codes, scales, column_scales);
  Linear linear{packed.weight(format, stacked), {}, stacked};
  std::vector<Buffer> buffers = std::move(packed.all);
  for (const nb::handle piece : bias) linear.bias.push_back(buffers.emplace_back(piece, "the bias").floats());
  return {std::move(linear), std::move(buffers)};
}

Owning<Router> make_router(nb::handle weight, int64_t experts, int64_t top_k, bool renormalizes) {
  std::vector<Buffer> buffers{Buffer(weight, "the router's weight")};
  const Router router{buffers[0].floats(), experts, top_k, renormalizes};
  return {router, std::move(buffers)};
}

Projection projection_of(const Linears& linears) {
  Projection projection;
  for (const auto& linear : linears) projection.layers.push_back(linear.part);
  return projection;
}

template <class Part>
std::optional<Part> part_of(const std::optional<Owning<Part>>& owning) {
  return owning ? std::optional(owning->part) : std::nullopt;
}

Layer make_layer(const KernelSet& kernel_set, const HeadCounts& heads, float scaling, ActivationFunction activation,
                 bool is_gated, const Linears& qkv_proj, const Linears& o_proj, const Linears& up_proj,
                 const Linears& down_proj, const Owning<Norm>& before_attention, const Owning<Norm>& before_mlp,
                 const OptionalNorm& after_attention, const OptionalNorm& after_mlp, const OptionalNorm& query_norm,
                 const OptionalNorm& key_norm, float sublayer_scale, const OptionalRouter& router) {
  DecoderLayer layer{.kernel_set = kernel_set,
                     .heads = heads,
                     .scaling = scaling,
                     .activation = activation,
                     .is_gated = is_gated,
                     .qkv_proj = projection_of(qkv_proj),
                     .o_proj = projection_of(o_proj),
                     .up_proj = projection_of(up_proj),
                     .down_proj = projection_of(down_proj),
                     .before_attention = before_attention.part,
                     .before_mlp = before_mlp.part,
                     .after_attention = part_of(after_attention),
                     .after_mlp = part_of(after_mlp),
                     .query_norm = part_of(query_norm),
                     .key_norm = part_of(key_norm),
                     .sublayer_scale = sublayer_scale,
                     .router = part_of(router)};
  layer.check();
  return {.layer = std::move(layer),
          .project = weights_of(before_attention, qkv_proj, query_norm, key_norm),
          .attend = weights_of(o_proj),
          .feed_forward = weights_of(o_proj, after_attention, before_mlp, router, up_proj, down_proj),
          .finish = weights_of(down_proj, after_mlp)};
}

struct Rows {
  float* data;
  int64_t count;
};

Rows rows_of(const Buffer& buffer, int64_t width) {
  const std::span<float> values = buffer.floats();
  if (std::ssize(values) % width != 0) buffer.fail("does not have the layer's width");
  return {values.data(), std::ssize(values) / width};
}

// A table has a row for each sequence, or one row that serves them all.
int64_t table_stride(const Buffer& table, int64_t count, int64_t rows, int64_t width) {
  if (count == width) return 0;
  if (count != checked_product({rows, width})) table.fail("does not fit the sequences and their tokens");
  return width;
}

Rotary rotary_of(const Buffer& cos, const Buffer& sin, int64_t rows, int64_t head_dim) {
  const std::vector<int64_t> shape = cos.shape();
  if (shape.empty() || shape.back() < 0 || shape.back() > head_dim) cos.fail("is wider than a head");
  const std::span<float> cosines = cos.floats();
  return {.cos = cosines.data(),
          .sin = sin.floats(cosines.size()),
          .width = shape.back(),
          .row_stride = table_stride(cos, cosines.size(), rows, shape.back())};
}

Mask mask_of(const Buffer& mask, int64_t rows, int64_t tokens) {
  if (mask.dtype() == DType::kBool) {
    const std::span<uint8_t> allowed = mask.elements<uint8_t>(DType::kBool);
    return {.allowed = allowed.data(), .row_stride = table_stride(mask, allowed.size(), rows, tokens)};
  }
  const std::span<float> added = mask.floats();
  return {.added = added.data(), .row_stride = table_stride(mask, added.size(), rows, tokens)};
}

KvCache cache_of(const Buffer& key_buffer, const Buffer& value_buffer, int64_t rows, const HeadCounts& heads,
                 bool stores_last) {
  const StridedFloats keys = key_buffer.strided_floats(), values = value_buffer.strided_floats();
  const std::vector<int64_t>& shape = keys.shape;
  if (shape.size() != 4 || shape[0] != rows || shape[1] != heads.kv_count || shape[3] != heads.head_dim) {
    key_buffer.fail("must have the shape (rows, KV heads, tokens, head dim)");
  }
  if (values.shape != shape) value_buffer.fail("must have the shape of the keys");
  require(is_size(shape[2]), "the cache has too many tokens");
  const auto cached = [](const StridedFloats& x) {
    return CachedHeads{x.data, x.strides[0], x.strides[1], x.strides[2]};
  };
  return {.keys = cached(keys), .values = cached(values), .tokens = shape[2], .stores_last = stores_last};
}

template <class Step>
void run_step(const StepWeights& weights, const Step& step) {
  weights.require_unmoved();
  nb::gil_scoped_release unlocked;
  step();
}

void project(const Layer& self, nb::handle x_tensor, nb::handle qkv_tensor, nb::handle cos_tensor,
             nb::handle sin_tensor) {
  const DecoderLayer& layer = self.layer;
  const Buffer x(x_tensor, "the input"), qkv(qkv_tensor, "the tensor of queries, keys and values");
  const Rows input = rows_of(x, layer.hidden_size());
  float* output = qkv.floats(checked_product({input.count, layer.qkv_size()}));
  std::optional<Buffer> cos, sin;
  Rotary rotary;
  if (!cos_tensor.is_none()) {
    cos.emplace(cos_tensor, "the table of cosines");
    sin.emplace(sin_tensor, "the table of sines");
    rotary = rotary_of(*cos, *sin, input.count, layer.heads.head_dim);
  }
  run_step(self.project, [&] { layer.project(input.count, input.data, rotary, output); });
}

// Runs the three steps after `project` in one call, as each return to Python costs a small model's token dearly.
// `all_reduce`, unless it is None, sums `out` over the ranks in place.
void complete(const Layer& self, nb::handle x_tensor, nb::handle qkv_tensor, nb::handle out_tensor,
              nb::handle keys_tensor, nb::handle values_tensor, bool stores_last, nb::handle mask_tensor, float softcap,
              nb::handle all_reduce) {
  const DecoderLayer& layer = self.layer;
  const Buffer x(x_tensor, "the input"), out(out_tensor, "the output");
  const Buffer qkv(qkv_tensor, "the tensor of queries, keys and values");
  const Buffer keys(keys_tensor, "the cache of keys"), values(values_tensor, "the cache of values");
  const Rows input = rows_of(x, layer.hidden_size());
  const int64_t rows = input.count, count = rows * layer.hidden_size();
  const float* projected = qkv.floats(checked_product({rows, layer.qkv_size()}));
  float* output = out.floats(count);
  const KvCache cache = cache_of(keys, values, rows, layer.heads, stores_last);
  std::optional<Buffer> mask_buffer;
  Mask mask;
  if (!mask_tensor.is_none())
    mask = mask_of(mask_buffer.emplace(mask_tensor, "the attention mask"), rows, cache.tokens);

  const auto sum_output = [&] {
    if (all_reduce.is_none()) return;
    all_reduce(out_tensor);
    x.require_unmoved();
    out.require_unmoved();
  };
  run_step(self.attend, [&] { layer.attend(rows, projected, cache, mask, softcap, output); });
  sum_output();
  std::vector<float> residual(output, output + count);
  run_step(self.feed_forward, [&] { layer.feed_forward(rows, input.data, residual.data(), output); });
  sum_output();
  run_step(self.finish, [&] { layer.finish(rows, residual.data(), output); });
}

}  // namespace

void bind_decoder(nb::module_& m) {
  nb::enum_<ActivationFunction>(m, "ActivationFunction")
      .value("SILU", ActivationFunction::kSilu)
      .value("GELU_TANH", ActivationFunction::kGeluTanh);

  nb::class_<HeadCounts>(m, "HeadCounts")
      .def(nb::init<int64_t, int64_t, int64_t, int64_t, int64_t>(), nb::kw_only(), "head_dim"_a, "query_count"_a,
           "kv_count"_a, "queries_per_kv"_a, "first"_a);

  nb::class_<Owning<Norm>>(m, "Norm").def(nb::new_(&make_norm), nb::kw_only(), "weight"_a, "bias"_a.none(), "epsilon"_a,
                                          "weight_offset"_a, "subtracts_mean"_a);

  nb::class_<Owning<Linear>>(m, "Linear")
      .def(nb::new_(&make_linear), nb::kw_only(), "format"_a, "codes"_a, "scales"_a, "column_scales"_a = nb::none(),
           "bias"_a, "stacked"_a = 1);

  nb::class_<Owning<Router>>(m, "Router")
      .def(nb::new_(&make_router), nb::kw_only(), "weight"_a, "experts"_a, "top_k"_a, "renormalizes"_a);

  nb::class_<Layer>(m, "DecoderLayer")
      .def(nb::new_(&make_layer), "kernel_set"_a, nb::kw_only(), "heads"_a, "scaling"_a, "activation"_a, "is_gated"_a,
           "qkv_proj"_a, "o_proj"_a, "up_proj"_a, "down_proj"_a, "before_attention"_a, "before_mlp"_a,
           "after_attention"_a.none(), "after_mlp"_a.none(), "query_norm"_a.none(), "key_norm"_a.none(),
           "sublayer_scale"_a = 1.0f, "router"_a = nb::none())
      .def("project", project, "x"_a, "qkv"_a, nb::kw_only(), "cos"_a.none(), "sin"_a.none())
      .def("complete", complete, "x"_a, "qkv"_a, "out"_a, nb::kw_only(), "keys"_a, "values"_a, "stores_last"_a,
           "mask"_a.none(), "softcap"_a, "all_reduce"_a.none());
}

}  // namespace anyshard
