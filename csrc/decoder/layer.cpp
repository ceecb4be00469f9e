#include "layer.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <numeric>

#include "checks.h"
#include "sums.h"

namespace anyshard {
namespace {

std::unique_ptr<float[]> workspace(std::initializer_list<int64_t> shape) {
  return std::unique_ptr<float[]>(new float[checked_product(shape)]);
}

std::unique_ptr<float[]> normalized(const Norm& norm, int64_t rows, const float* x) {
  const int64_t width = std::ssize(norm.weight);
  auto normed = workspace({rows, width});
  for (int64_t row = 0; row < rows; ++row) norm.apply(x + row * width, normed.get() + row * width);
  return normed;
}

// out = projection(norm(x))
void project_normed(const KernelSet& kernel_set, const Norm& norm, const Projection& projection, int64_t rows,
                    const float* x, float* out) {
  projection.multiply(kernel_set, normalized(norm, rows, x).get(), rows, out);
  for (int64_t row = 0; row < rows; ++row) projection.add_bias(out + row * projection.outputs());
}

// y = x + scale * norm(y + bias)
void add_to_residual(const Projection& source, const std::optional<Norm>& norm, float scale, int64_t rows,
                     const float* x, float* y) {
  const int64_t width = source.outputs();
  for (int64_t row = 0; row < rows; ++row, x += width, y += width) {
    source.add_bias(y);
    if (norm) norm->apply(y, y);
    for (int64_t i = 0; i < width; ++i) y[i] = x[i] + scale * y[i];
  }
}

// Turns the outputs of up_proj into the inputs of down_proj, in place.
void activate_rows(const DecoderLayer& layer, int64_t rows, float* wide) {
  const int64_t width = layer.up_proj.outputs(), inner = layer.down_proj.inputs();
  for (int64_t row = 0; row < rows; ++row) {
    float* values = wide + row * width;
    layer.kernel_set.kernels->activate(layer.activation, values, layer.is_gated ? values + inner : nullptr, inner);
    // Gating halves each row, and down_proj needs the rows end to end.
    if (row > 0 && layer.is_gated) std::copy_n(values, inner, wide + row * inner);
  }
}

void run_mlp(const DecoderLayer& layer, int64_t rows, const float* x, float* out) {
  const auto wide = workspace({rows, layer.up_proj.outputs()});
  project_normed(layer.kernel_set, layer.before_mlp, layer.up_proj, rows, x, wide.get());
  activate_rows(layer, rows, wide.get());
  layer.down_proj.multiply(layer.kernel_set, wide.get(), rows, out);
}

void run_mixture(const DecoderLayer& layer, int64_t rows, const float* x, float* out) {
  const auto normed = normalized(layer.before_mlp, rows, x);
  const Routes routes = layer.router->route(normed.get(), rows);
  const int64_t pairs = std::ssize(routes.rows), hidden = layer.hidden_size();
  const auto wide = workspace({pairs, layer.up_proj.outputs()}), outputs = workspace({pairs, hidden});
  const PackedWeight &up = layer.up_proj.layers.front().weight, &down = layer.down_proj.layers.front().weight;
  layer.kernel_set.multiply_grouped({up, normed.get(), routes.rows, routes.experts, wide.get()});
  activate_rows(layer, pairs, wide.get());
  std::vector<int64_t> each_pair(pairs);
  std::iota(each_pair.begin(), each_pair.end(), 0);
  layer.kernel_set.multiply_grouped({down, wide.get(), each_pair, routes.experts, outputs.get()});

  std::fill_n(out, rows * hidden, 0.0f);
  for (int64_t pair = 0; pair < pairs; ++pair) {
    float* sum = out + routes.rows[pair] * hidden;
    const float weight = routes.weights[pair];
    for (int64_t i = 0; i < hidden; ++i) sum[i] += weight * outputs[pair * hidden + i];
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
    require(f.k == first.k, "linear layers that read one input differ in their widths");
    require(layer.stacked > 0, "a stack needs a weight");
    outputs += f.n;
    require(is_size(outputs), "a projection has too many outputs");
    int64_t biases = 0;
    for (const auto& piece : layer.bias) biases += piece.size();
    require(layer.bias.empty() || biases == f.n, "a bias does not fit its layer");
  }
}

void check_mixture(const DecoderLayer& layer) {
  const Router& router = *layer.router;
  require(router.top_k > 0 && router.top_k <= router.experts, "the router chooses an impossible number of experts");
  require(std::ssize(router.weight) == checked_product({router.experts, layer.hidden_size()}),
          "the router's weight has the wrong size");
  for (const Projection* projection : {&layer.up_proj, &layer.down_proj}) {
    const Linear& stack = projection->layers.front();
    require(projection->layers.size() == 1 && stack.stacked == router.experts && stack.bias.empty(),
            "a mixture needs stacks of one weight for each expert, with no bias");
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
  if (router) check_mixture(*this);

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
  add_to_residual(o_proj, after_attention, sublayer_scale, rows, x, attended);
  if (router) {
    run_mixture(*this, rows, attended, out);
  } else {
    run_mlp(*this, rows, attended, out);
  }
}

void DecoderLayer::finish(int64_t rows, const float* residual, float* out) const {
  add_to_residual(down_proj, after_mlp, sublayer_scale, rows, residual, out);
}

}  // namespace anyshard
