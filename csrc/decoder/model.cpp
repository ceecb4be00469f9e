#include "model.h"

#include "checks.h"

namespace anyshard {

void check(const Model& model) {
  require(0 <= model.rank && model.rank < model.ranks(), "the rank is not one of the model's");
  check_counts(model.hidden, model.ranks());
  const int64_t width = model.hidden_size();
  require(width > 0 && total_of(model.hidden) == width, "the linear layers disagree on the hidden size");
  require(!model.blocks.empty(), "a model needs a block");
  if (model.tokens) model.tokens->check(model.rank, model.ranks(), width);
  if (model.positions) model.positions->check(model.rank, model.ranks(), width);
  for (const ResidualBlock& each : model.blocks) {
    check_norm(each.norm, width);
    check_norm(each.post_norm, width);
    each.block->check(model);
  }
  if (const auto& output = model.output) {
    check_counts(output->vocabulary, model.ranks());
    check_linear(output->linear, width, 1);
    require(output->linear.outputs() == output->vocabulary[model.rank], "the output layer does not fit the vocabulary");
  }
}

void check_last_linear(const Model& model, const Linear& linear, const Counts& inner, int64_t stacked) {
  check_counts(inner, model.ranks());
  check_linear(linear, total_of(inner), stacked);
  require(linear.outputs() == model.hidden[model.rank], "the linear layers disagree on the hidden size");
}

void check_cache(const Model& model, const CacheShape& cache) {
  constexpr const char* kProblem = "the KV cache was made for another model";
  int64_t layer = 0;
  for (const ResidualBlock& each : model.blocks) {
    if (const auto state = each.block->state())
      require(layer < cache.layers() && cache.kv(layer++) == *state, kProblem);
  }
  require(layer == cache.layers(), kProblem);
}

}  // namespace anyshard
