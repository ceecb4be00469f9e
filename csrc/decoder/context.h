// What a block has to work with in a step: the batch, the threads, the other ranks, and scratch memory.
#pragma once

#include <memory>
#include <utility>

#include "batch.h"
#include "gather.h"
#include "model.h"

namespace anyshard {

class StepContext {
 public:
  StepContext(const KernelSet& kernel_set, const Model& model, const Batch& batch, const AllGather& all_gather);

  // out = x through each linear layer, end to end, in one round of tasks.
  void project(std::span<const Linear> linears, const Rows& x, Rows& out);
  // The same for stacks. Row i of `out` is row rows[i] of x, through the weights of experts[i].
  void project_by_expert(std::span<const Linear> stacks, const Rows& x, std::span<const int64_t> rows,
                         std::span<const int64_t> experts, Rows& out);

  // The step's one object of this type, for memory that all blocks of a kind reuse. It is made from this context.
  template <class Scratch>
  Scratch& scratch() {
    static char tag;
    for (const auto& [key, value] : scratch_) {
      if (key == &tag) return *static_cast<Scratch*>(value.get());
    }
    const auto made = std::make_shared<Scratch>(*this);
    scratch_.emplace_back(&tag, made);
    return *made;
  }

  const KernelSet& kernel_set;
  const Model& model;
  const Batch& batch;
  Gatherer gatherer;
  std::vector<RopeTable> rope_tables;  // one for each of the model's RoPEs

  // A block reads `normed` and writes `update`. The two between are its to use.
  Rows normed, wide, inner, update;
  // For a block with state: its layer of the KV cache, and whether `update` must have rows only for the tokens that
  // give a result.
  int64_t cache_layer = 0;
  bool outputs_only = false;

 private:
  void add_biases(std::span<const Linear> linears, std::span<const int64_t> experts, const Rows& out) const;

  std::vector<Matmul> matmuls_;
  std::vector<std::pair<const void*, std::shared_ptr<void>>> scratch_;
};

}  // namespace anyshard
