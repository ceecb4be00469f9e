#include "layer.h"

#include <algorithm>
#include <cmath>
#include <memory>

namespace anyshard {
namespace {

std::unique_ptr<float[]> scratch(int64_t count) { return std::unique_ptr<float[]>(new float[count]); }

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

void project_normed(const DecoderLayer& layer, const Norm& norm, const Projection& projection, int64_t rows,
                    const float* x, float* out, int64_t stride) {
  const auto normed = scratch(rows * layer.hidden);
  for (int64_t row = 0; row < rows; ++row)
    norm.apply(x + row * layer.hidden, &normed[row * layer.hidden], layer.hidden);
  projection.multiply(layer.engine, normed.get(), rows, out, stride);
  for (int64_t row = 0; row < rows; ++row) projection.add_bias(out + row * stride);
}

// y = x + norm(y + bias)
void add_to_residual(const Projection& source, const std::optional<Norm>& norm, int64_t rows, int64_t width,
                     const float* x, float* y) {
  for (int64_t row = 0; row < rows; ++row, x += width, y += width) {
    source.add_bias(y);
    if (norm) norm->apply(y, y, width);
    for (int64_t i = 0; i < width; ++i) y[i] += x[i];
  }
}

}  // namespace

void Norm::apply(const float* x, float* out, int64_t width) const {
  const float mean = is_centred ? sum_of(width, [&](int64_t i) { return x[i]; }) / width : 0;
  const float variance = sum_of(width, [&](int64_t i) { return (x[i] - mean) * (x[i] - mean); }) / width;
  const float inverse = 1 / std::sqrt(variance + epsilon), shift = offset;
  for (int64_t i = 0; i < width; ++i) out[i] = (x[i] - mean) * inverse * (shift + weight[i]);
  for (int64_t i = 0; bias && i < width; ++i) out[i] += bias[i];
}

int64_t Projection::width() const {
  int64_t total = 0;
  for (const Product& product : products) total += product.format.n;
  return total;
}

void Projection::multiply(const Engine& engine, const float* x, int64_t rows, float* out, int64_t out_stride) const {
  std::vector<Product> jobs = products;
  for (Product& job : jobs) {
    job.x = x, job.m = rows, job.out = out, job.out_stride = out_stride;
    out += job.format.n;
  }
  engine.multiply(jobs);
}

void Projection::add_bias(float* row) const {
  for (const auto& [bias, count] : biases) {
    for (int64_t i = 0; bias && i < count; ++i) row[i] += bias[i];
    row += count;
  }
}

void DecoderLayer::project(int64_t rows, const float* x, const float* cos, const float* sin, int64_t table_stride,
                           int64_t rotated, float* projected) const {
  if (heads == 0) return std::fill(projected, projected + rows * qkv_width(), 0.0f);
  project_normed(*this, before_attention, qkv, rows, x, projected, qkv_width());
  for (int64_t row = 0, half = rotated / 2; row < rows; ++row, cos += table_stride, sin += table_stride) {
    for (int64_t head = 0; head < heads + kv_heads; ++head) {
      float* v = projected + row * qkv_width() + head * head_width;
      if (const auto& norm = head < heads ? query_norm : key_norm) norm->apply(v, v, head_width);
      for (int64_t i = 0; i < half; ++i) {
        const float a = v[i], b = v[half + i];
        v[i] = a * cos[i] - b * sin[i];
        v[half + i] = b * cos[half + i] + a * sin[half + i];
      }
    }
  }
}

void DecoderLayer::attend(int64_t rows, const float* projected, Cached keys, Cached values, int64_t tokens,
                          bool appends, const bool* allowed, const float* added, int64_t mask_stride,
                          float* attended) const {
  const auto start = [](const Cached& c, int64_t row, int64_t head) {
    return c.data + row * c.row_stride + head * c.head_stride;
  };
  for (int64_t i = 0; appends && i < rows * kv_heads; ++i) {
    const int64_t row = i / kv_heads, head = i % kv_heads;
    const float* key = projected + row * qkv_width() + (heads + head) * head_width;
    std::copy_n(key, head_width, start(keys, row, head) + (tokens - 1) * keys.token_stride);
    std::copy_n(key + kv_heads * head_width, head_width, start(values, row, head) + (tokens - 1) * values.token_stride);
  }
  const int64_t padded = ceil_div(tokens, 16) * 16;
  const auto mixed = scratch(rows * heads * head_width), scores = scratch(rows * heads * padded);
  run_tasks(engine.parallel_for, rows * heads, 1, [&](int64_t task) {
    const int64_t row = task / heads, head = task % heads, kv_head = (first + head) / group;
    engine.kernels->attend({projected + row * qkv_width() + head * head_width, start(keys, row, kv_head),
                            start(values, row, kv_head), head_width, tokens, keys.token_stride, values.token_stride,
                            scaling, softcap, allowed ? allowed + row * mask_stride : nullptr,
                            added ? added + row * mask_stride : nullptr, &scores[task * padded],
                            &mixed[task * head_width]});
  });
  mix.multiply(engine, mixed.get(), rows, attended, hidden);
}

void DecoderLayer::feed_forward(int64_t rows, const float* x, float* attended, float* out) const {
  add_to_residual(mix, after_attention, rows, hidden, x, attended);
  const int64_t width = up.width(), inner = is_gated ? width / 2 : width;
  const auto wide = scratch(rows * width);
  project_normed(*this, before_mlp, up, rows, attended, wide.get(), width);
  for (int64_t row = 0; row < rows; ++row) {
    float* values = wide.get() + row * width;
    engine.kernels->activate(values, is_gated ? values + inner : nullptr, inner, is_silu);
    if (row > 0 && is_gated) std::copy_n(values, inner, wide.get() + row * inner);
  }
  down.multiply(engine, wide.get(), rows, out, hidden);
}

void DecoderLayer::finish(int64_t rows, const float* residual, float* out) const {
  add_to_residual(down, after_mlp, rows, hidden, residual, out);
}

}  // namespace anyshard
