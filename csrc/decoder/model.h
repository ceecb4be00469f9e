// One rank's part of a decoder-only language model.
#pragma once

#include "block.h"
#include "embedding.h"
#include "rope.h"

namespace anyshard {

// logits = cap * tanh(linear(x) / divisor / cap)
struct OutputLayer {
  Linear linear;
  Counts vocabulary;
  float divisor;
  float softcap;  // 0 for none
};

// All blocks of a model, or a stage: some consecutive ones. The first stage alone has embeddings and an output layer.
struct Model {
  int64_t rank;
  Counts hidden;  // the outputs of each block
  std::optional<Embedding> tokens;
  std::optional<Embedding> positions;
  float input_scale;
  std::vector<Rope> ropes;
  std::vector<ResidualBlock> blocks;
  Norm final_norm;
  std::optional<OutputLayer> output;
  bool has_last_layer = true;

  bool is_whole() const { return tokens && has_last_layer; }
  int64_t ranks() const { return std::ssize(hidden); }
  int64_t hidden_size() const { return std::ssize(final_norm.weight); }
};

// Throws unless the parts fit each other. All other code relies on that.
void check(const Model& model);

// The same for a block's last linear layer, of whose inputs the ranks have `inner`.
void check_last_linear(const Model& model, const Linear& linear, const Counts& inner, int64_t stacked);

// Throws unless the cache has one fitting layer for each block with state, in order.
void check_cache(const Model& model, const CacheShape& cache);

}  // namespace anyshard
