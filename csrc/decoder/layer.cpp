#include "layer.h"

#include <algorithm>
#include <cmath>
#include <memory>

#include "checks.h"

namespace anyshard {
namespace {

std::unique_ptr<float[]> workspace(std::initializer_list<int64_t> shape) {
  return std::unique_ptr<float[]>(new float[checked_product(shape)]);
}

// In several running sums, so that the compiler may vectorize it.
template <class Term>
float sum_of(int64_t count, Term term) {
  float sums[16] = {}, total = 0;
  int64_t i = 0;
  for (; i + 16 <= count; i += 16) {
    for (int lane = 0; lane < 16; ++lane) sums[lane] += term(i + lane);
  }
  for (; i < count; ++i) total += term(i);
  for (const float sum : sums) total += sum;
  return total;
}

// out = projection(norm(x))
void project_normed(const KernelSet& kernel_set, const Norm& norm, const Projection& projection, int64_t rows,
                    const float* x, float* out) {
  const int64_t inputs = projection.inputs(), outputs = projection.outputs();
  const auto normed = workspace({rows, inputs});
  for (int64_t row = 0; row < rows; ++row) norm.apply(x + row * inputs, normed.get() + row * inputs);
  projection.multiply(kernel_set, normed.get(), rows, out);
  for (int64_t row = 0; row < rows; ++row) projection.add_bias(out + row * outputs);
}

// y = x + norm(y + bias)
void add_to_residual(const Projection& source, const std::optional<Norm>& norm, int64_t rows, const float* x,
                     float* y) {
  const int64_t width = source.outputs();
  for (int64_t row = 0; row < rows; ++row, x += width, y += width) {
    source.add_bias(y);
    if (norm) norm->apply(y, y);
    for (int64_t i = 0; i < width; ++i) y[i] += x[i];
  }
}

void rotate(float* head, const float* cos, const float* sin, int64_t width) {
  const int64_t half = width / 2;
  for (int64_t i = 0; i < half; ++i) {
    const float a = head[i], b = head[half + i];
    head[i] = a * cos[i] - b * sin[i];
    head[half + i] = b * cos[half + i] + a * sin[half + i];
  }
}

void check_projection(const Projection& projection) {
  require(!projection.layers.empty(), "a projection needs a layer");
  const Format& first = projection.layers.front().weight.format;
  int64_t outputs = 0;
  for (const Linear& layer : projection.layers) {
    const Format& f = layer.weight.format;
    require(f.k == first.k && f.lead == first.lead && f.bits == first.bits && f.zero_point == first.zero_point,
            "linear layers that read one input differ in their formats");
    outputs += f.n;
    require(is_size(outputs), "a projection has too many outputs");
    int64_t biases = 0;
    for (const auto& piece : layer.bias) biases += piece.size();
    require(layer.bias.empty() || biases == f.n, "a bias does not fit its layer");
  }
}

bool fits(const std::optional<Norm>& norm, int64_t width) { return !norm || std::ssize(norm->weight) == width; }

}  // namespace

void Norm::apply(const float* x, float* out) const {
  const int64_t width = weight.size();
  const float mean = subtracts_mean ? sum_of(width, [&](int64_t i) { return x[i]; }) / width : 0;
  const float variance = sum_of(width, [&](int64_t i) { return (x[i] - mean) * (x[i] - mean); }) / width;
  const float inverse = 1 / std::sqrt(variance + epsilon);
  const float offset = weight_offset;  // a local, which the compiler knows that `out` cannot overlap
  for (int64_t i = 0; i < width; ++i) out[i] = (x[i] - mean) * inverse * (offset + weight[i]);
  if (!bias) return;
  for (int64_t i = 0; i < width; ++i) out[i] += bias[i];
}

int64_t Projection::outputs() const {
  int64_t total = 0;
  for (const Linear& layer : layers) total += layer.weight.format.n;
  return total;
}

void Projection::multiply(const KernelSet& kernel_set, const float* x, int64_t rows, float* out) const {
  if (rows == 0) return;
  std::vector<Matmul> matmuls;
  matmuls.reserve(layers.size());
  for (const Linear& layer : layers) {
    matmuls.push_back({.weight = layer.weight,
                       .bias = nullptr,
                       .is_bfloat16 = false,
                       .x = x,
                       .m = rows,
                       .out = out,
                       .out_stride = outputs()});
    out += layer.weight.format.n;
  }
  kernel_set.multiply(matmuls);
}

void Projection::add_bias(float* row) const {
  for (const Linear& layer : layers) {
    float* value = row;
    for (const auto& piece : layer.bias) {
      for (const float bias : piece) *value++ += bias;
    }
    row += layer.weight.format.n;
  }
}

void DecoderLayer::check() const {
  for (const Projection* projection : {&qkv_proj, &o_proj, &up_proj, &down_proj}) check_projection(*projection);
  const int64_t hidden = hidden_size();
  require(hidden > 0 && qkv_proj.inputs() == hidden && up_proj.inputs() == hidden && down_proj.outputs() == hidden,
          "the linear layers disagree on the hidden size");
  require(up_proj.outputs() == down_proj.inputs() * (is_gated ? 2 : 1), "the MLP's layers disagree on its width");

  require(heads.head_dim > 0 && heads.kv_count > 0 && heads.queries_per_kv > 0 && is_size(heads.first),
          "the numbers of heads are impossible");
  const int64_t queries = checked_product({heads.query_count, heads.head_dim});
  const int64_t keys = checked_product({heads.kv_count, heads.head_dim});
  require(o_proj.inputs() == queries && qkv_proj.outputs() == (queries == 0 ? 0 : queries + 2 * keys),
          "the attention's layers disagree on the numbers of heads");
  require(heads.first + heads.query_count <= checked_product({heads.kv_count, heads.queries_per_kv}),
          "a query head has no KV head");

  require(fits(before_attention, hidden) && fits(before_mlp, hidden) && fits(after_attention, hidden) &&
              fits(after_mlp, hidden) && fits(query_norm, heads.head_dim) && fits(key_norm, heads.head_dim),
          "a norm has the wrong width");
}

void DecoderLayer::project(int64_t rows, const float* x, const Rotary& rotary, float* qkv) const {
  if (heads.query_count == 0) {
    std::fill_n(qkv, rows * qkv_size(), 0.0f);
    return;
  }
  project_normed(kernel_set, before_attention, qkv_proj, rows, x, qkv);
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t table_row = row * rotary.row_stride;
    for (int64_t index = 0; index < heads.query_count + heads.kv_count; ++index) {
      float* head = qkv + row * qkv_size() + index * heads.head_dim;
      const std::optional<Norm>& norm = index < heads.query_count ? query_norm : key_norm;
      if (norm) norm->apply(head, head);
      rotate(head, rotary.cos + table_row, rotary.sin + table_row, rotary.width);
    }
  }
}

void DecoderLayer::attend(int64_t rows, const float* qkv, const KvCache& cache, const Mask& mask, float softcap,
                          float* attended) const {
  const int64_t head_dim = heads.head_dim, last = cache.tokens - 1;
  for (int64_t row = 0; cache.stores_last && row < rows; ++row) {
    for (int64_t head = 0; head < heads.kv_count; ++head) {
      const float* key = qkv + row * qkv_size() + (heads.query_count + head) * head_dim;
      const float* value = key + heads.kv_count * head_dim;
      std::copy_n(key, head_dim, cache.keys.head(row, head) + last * cache.keys.token_stride);
      std::copy_n(value, head_dim, cache.values.head(row, head) + last * cache.values.token_stride);
    }
  }
  const int64_t padded_tokens = ceil_div(cache.tokens, kScorePadding) * kScorePadding;
  const auto head_outputs = workspace({rows, heads.query_count, head_dim});
  const auto scores = workspace({rows, heads.query_count, padded_tokens});
  run_tasks(kernel_set.parallel_for, rows * heads.query_count, 1, [&](int64_t task) {
    const int64_t row = task / heads.query_count, head = task % heads.query_count;
    const int64_t kv_head = (heads.first + head) / heads.queries_per_kv;
    kernel_set.kernels->attend({.query = qkv + row * qkv_size() + head * head_dim,
                                .keys = cache.keys.head(row, kv_head),
                                .values = cache.values.head(row, kv_head),
                                .head_dim = head_dim,
                                .tokens = cache.tokens,
                                .key_stride = cache.keys.token_stride,
                                .value_stride = cache.values.token_stride,
                                .scaling = scaling,
                                .softcap = softcap,
                                .allowed = mask.allowed ? mask.allowed + row * mask.row_stride : nullptr,
                                .added = mask.added ? mask.added + row * mask.row_stride : nullptr,
                                .scores = &scores[task * padded_tokens],
                                .out = &head_outputs[task * head_dim]});
  });
  o_proj.multiply(kernel_set, head_outputs.get(), rows, attended);
}

void DecoderLayer::feed_forward(int64_t rows, const float* x, float* attended, float* out) const {
  add_to_residual(o_proj, after_attention, rows, x, attended);
  const int64_t width = up_proj.outputs(), inner = down_proj.inputs();
  const auto wide = workspace({rows, width});
  project_normed(kernel_set, before_mlp, up_proj, rows, attended, wide.get());
  for (int64_t row = 0; row < rows; ++row) {
    float* values = wide.get() + row * width;
    kernel_set.kernels->activate(activation, values, is_gated ? values + inner : nullptr, inner);
    // Gating halves each row, and down_proj needs the rows end to end.
    if (row > 0 && is_gated) std::copy_n(values, inner, wide.get() + row * inner);
  }
  down_proj.multiply(kernel_set, wide.get(), rows, out);
}

void DecoderLayer::finish(int64_t rows, const float* residual, float* out) const {
  add_to_residual(down_proj, after_mlp, rows, residual, out);
}

}  // namespace anyshard
