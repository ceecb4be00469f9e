// One rank's part of a decoder-only language model.
//
// Every linear layer is divided by its outputs, so each number is computed by one rank, from whole inputs. No sum
// crosses ranks, and the bits cannot depend on the split.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "kernels/kernel_set.h"

namespace anyshard {

// How many features each rank has of a vector, in order.
using Counts = std::vector<int64_t>;

int64_t total_of(const Counts& counts);
// The index of a rank's first feature.
int64_t start_of(const Counts& counts, int64_t rank);

// RMS norm, or layer norm if it subtracts the mean.
struct Norm {
  std::span<const float> weight;
  const float* bias;  // as long as the weight, or null
  float epsilon;
  float weight_offset;  // is added to the weight
  bool subtracts_mean;

  void apply(const float* x, float* out) const;
};

// This rank's output channels of a linear layer, or of each in a stack of experts.
struct Linear {
  PackedWeight weight;
  // None at all, or pieces that together have a value for each output. A stack has one whole piece for each weight.
  std::vector<std::span<const float>> bias;
  int64_t stacked;  // how many weights of this format lie end to end

  int64_t inputs() const { return weight.format.k; }
  int64_t outputs() const { return weight.format.n; }
  // Adds the bias of one of the weights to a row of outputs.
  void add_bias(float* row, int64_t index = 0) const;
};

// Linear layers that read one input. Their outputs lie end to end in each row.
using Projection = std::vector<Linear>;

int64_t outputs_of(const Projection& projection);

// This rank's rows of a table, which is in floats or is the weight of the output layer.
struct Embedding {
  std::span<const float> floats;
  std::optional<PackedWeight> packed;
  Counts rows;  // a single count if every rank has the whole table
  float scale;

  void read_row(int64_t own_row, int64_t width, float* out) const;
};

// Turns the two halves of the first `2 * frequencies.size()` features of a head.
struct Rotary {
  std::span<const float> frequencies;
  float scale;
};

// This rank's attention heads. Query head i reads KV head (first + i) / queries_per_kv.
struct HeadCounts {
  int64_t head_dim;
  int64_t query_count;
  int64_t kv_count;
  int64_t queries_per_kv;
  int64_t first;
};

struct AttentionSublayer {
  HeadCounts heads;
  Projection qkv_proj;  // gives all queries, then all keys, then all values
  Linear o_proj;
  Counts inner;  // the inputs of o_proj
  std::optional<Norm> query_norm, key_norm;
  std::optional<int64_t> rotary;  // an index into the model's
  std::optional<int64_t> window;  // how many tokens a query sees, itself included
  float scaling;
  float softcap;                 // 0 for none
  std::span<const float> sinks;  // none, or a score for each query head, of a token whose value is zero
};

// Takes the experts with the highest scores, and weighs them by the softmax of the scores.
struct Router {
  std::span<const float> weight;  // a row for each expert
  const float* bias;              // may be null
  int64_t experts;
  int64_t top_k;
  bool renormalizes;  // then the chosen experts' weights add up to 1
};

// Where up_proj gives each feature's gate: nowhere, in the first half of a row, or just before the feature.
enum class Gates { kNone, kHalves, kPairs };

struct MlpSublayer {
  Projection up_proj;
  Linear down_proj;
  Counts inner;  // the inputs of down_proj
  Activation activation;
  Gates gates;
  std::optional<Router> router;  // with it, up_proj and down_proj are each one stack
};

//   h = x + scale * after_attention(attention(before_attention(x)))
//   y = h + scale * after_mlp(mlp(before_mlp(h)))
struct Layer {
  AttentionSublayer attention;
  MlpSublayer mlp;
  Norm before_attention, before_mlp;
  std::optional<Norm> after_attention, after_mlp;
  float scale;
};

// logits = cap * tanh(linear(x) / divisor / cap)
struct OutputLayer {
  Linear linear;
  Counts vocabulary;
  float divisor;
  float softcap;  // 0 for none
};

// All layers of a model, or a stage: some consecutive ones. The first stage alone has embeddings and an output layer.
struct Model {
  int64_t rank;
  Counts hidden;  // the outputs of each o_proj and down_proj
  std::optional<Embedding> tokens;
  std::optional<Embedding> positions;
  float input_scale;
  std::vector<Rotary> rotaries;
  std::vector<Layer> layers;
  Norm final_norm;
  std::optional<OutputLayer> output;
  bool has_last_layer = true;

  bool is_whole() const { return tokens && has_last_layer; }
  int64_t ranks() const { return std::ssize(hidden); }
  int64_t hidden_size() const { return std::ssize(final_norm.weight); }
  const HeadCounts& heads() const { return layers.front().attention.heads; }
};

// Throws unless the parts fit each other. All other code relies on that.
void check(const Model& model);

}  // namespace anyshard
