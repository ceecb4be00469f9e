// One decoder layer for one new token of each sequence. It runs in four steps, between which ranks may add up
// their parts. Activations are dense arrays with a row for each sequence.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "kernels/kernel_set.h"
#include "router.h"

namespace anyshard {

// RMS norm, or layer norm if it subtracts the mean.
struct Norm {
  std::span<const float> weight;
  const float* bias;  // as long as the weight, or null
  float epsilon;
  float weight_offset;  // is added to the weight
  bool subtracts_mean;

  void apply(const float* x, float* out) const;
};

struct Linear {
  PackedWeight weight;
  // Pieces that together have one value for each output, or none at all.
  std::vector<std::span<const float>> bias;
  int64_t stacked;  // how many weights of this format lie end to end: one for each expert, or else 1
};

// Linear layers that read one input. Their outputs lie end to end in each row.
struct Projection {
  std::vector<Linear> layers;

  int64_t inputs() const { return layers.front().weight.format.k; }
  int64_t outputs() const;
  // Leaves out the bias, which must be added once, after the ranks' parts.
  void multiply(const KernelSet& kernel_set, const float* x, int64_t rows, float* out) const;
  void add_bias(float* row) const;
};

// This rank's attention heads. Query head i reads KV head (first + i) / queries_per_kv.
struct HeadCounts {
  int64_t head_dim;
  int64_t query_count;
  int64_t kv_count;  // a rank with no heads still caches one, of zeros
  int64_t queries_per_kv;
  int64_t first;
};

// Rotary tables, which cover the first `width` features of each head. A width of 0 rotates nothing.
struct Rotary {
  const float *cos = nullptr, *sin = nullptr;
  int64_t width = 0, row_stride = 0;
};

// Keys or values, of shape (rows, KV heads, tokens, head dim).
struct CachedHeads {
  float* data;
  int64_t row_stride, head_stride, token_stride;

  float* head(int64_t row, int64_t index) const { return data + row * row_stride + index * head_stride; }
};

struct KvCache {
  CachedHeads keys, values;
  int64_t tokens;
  bool stores_last;  // whether the last token's key and value are still to be written
};

// One of the two kinds that `Attention` knows, or neither.
struct Mask {
  const uint8_t* allowed = nullptr;
  const float* added = nullptr;
  int64_t row_stride = 0;
};

struct DecoderLayer {
  KernelSet kernel_set;
  HeadCounts heads;
  float scaling;
  ActivationFunction activation;
  bool is_gated;  // then up_proj gives the gate's outputs first
  Projection qkv_proj, o_proj, up_proj, down_proj;
  Norm before_attention, before_mlp;
  std::optional<Norm> after_attention, after_mlp, query_norm, key_norm;
  float sublayer_scale;  // of what the attention and the MLP add to the residual stream
  // With it the MLP is a mixture, and up_proj and down_proj are each one stack of the experts' weights.
  std::optional<Router> router;

  // Throws unless the parts fit each other. The steps rely on that.
  void check() const;

  int64_t hidden_size() const { return o_proj.outputs(); }
  int64_t qkv_size() const { return (heads.query_count + 2 * heads.kv_count) * heads.head_dim; }

  void project(int64_t rows, const float* x, const Rotary& rotary, float* qkv) const;
  // Gives this rank's part of the attention's output.
  void attend(int64_t rows, const float* qkv, const KvCache& cache, const Mask& mask, float softcap,
              float* attended) const;
  // Turns `attended` into the residual stream, and gives this rank's part of the MLP's output.
  void feed_forward(int64_t rows, const float* x, float* attended, float* out) const;
  // Turns `out` into the layer's output.
  void finish(int64_t rows, const float* residual, float* out) const;
};

}  // namespace anyshard
