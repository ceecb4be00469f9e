// One decoder layer for one new token of each sequence. It is cut into steps where ranks add up their parts.
#pragma once

#include <optional>
#include <tuple>
#include <vector>

#include "../quant/driver.h"

namespace anyshard {

// RMS norm, or layer norm if it is centred. The weight counts as `offset` + weight.
struct Norm {
  const float *weight, *bias;
  float epsilon, offset;
  bool is_centred;

  void apply(const float* x, float* out, int64_t width) const;
};

// Linear layers that read one input. Their outputs lie end to end in each row.
struct Projection {
  std::vector<Product> products;
  std::vector<std::pair<const float*, int64_t>> biases;  // stretches that lie end to end too; null adds nothing

  int64_t width() const;
  void multiply(const Engine& engine, const float* x, int64_t rows, float* out, int64_t out_stride) const;
  void add_bias(float* row) const;
};

// Keys or values, of shape (rows, KV heads, tokens, head width).
struct Cached {
  float* data;
  int64_t row_stride, head_stride, token_stride;
};

struct DecoderLayer {
  Engine engine;
  int64_t hidden, head_width;
  // Query head i reads KV head (first + i) / group. A rank with no heads still caches one, which is blank.
  int64_t heads, kv_heads, group, first;
  float scaling, softcap;
  bool is_silu, is_gated;
  Projection qkv, mix, up, down;
  Norm before_attention, before_mlp;
  std::optional<Norm> after_attention, after_mlp, query_norm, key_norm;

  int64_t qkv_width() const { return (heads + 2 * kv_heads) * head_width; }

  // The rotary tables cover the first `rotated` features of each head.
  void project(int64_t rows, const float* x, const float* cos, const float* sin, int64_t table_stride, int64_t rotated,
               float* projected) const;
  // With `appends`, it first stores the new key and value as the last of the tokens.
  void attend(int64_t rows, const float* projected, Cached keys, Cached values, int64_t tokens, bool appends,
              const bool* allowed, const float* added, int64_t mask_stride, float* attended) const;
  // Turns `attended` into the residual stream, and gives this rank's part of the MLP's output.
  void feed_forward(int64_t rows, const float* x, float* attended, float* out) const;
  void finish(int64_t rows, const float* residual, float* out) const;
};

}  // namespace anyshard
