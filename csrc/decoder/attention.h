// From the outputs of qkv_proj to the inputs of o_proj, for this rank's heads.
#pragma once

#include "batch.h"
#include "model.h"
#include "rows.h"

namespace anyshard {

class BatchAttention {
 public:
  BatchAttention(const KernelSet& kernel_set, const Model& model, const Batch& batch);

  // Caches all the new keys and values, and overwrites `qkv`. With `outputs_only`, it gives rows only for the tokens
  // that give a result.
  void run(int64_t layer, const Rows& qkv, bool outputs_only, Rows& out);

 private:
  struct Token {
    const Segment* segment;
    int64_t slot;
  };

  // Up to kMaxQueries queries of one sequence that read one KV head.
  struct Block {
    const Segment* segment;
    int64_t kv_head, first_query, count;
    int64_t first_span, end_span;
  };

  // Some spans of a block, and the first of the rows that take their result.
  struct Task {
    int64_t block, first_span, end_span, result;
  };

  // Where a query comes from, and where its result goes.
  struct Place {
    int64_t row, head, out_row;
  };

  void plan_blocks(bool outputs_only);
  void plan_tasks();
  void prepare_head(int64_t row, const std::optional<Norm>& norm, float* head) const;
  void cache_keys_and_values(const Rows& qkv) const;
  void round_queries(const Rows& qkv);
  void attend(const Task& task) const;
  void finish(int64_t block, const Rows& out) const;
  PartialAttention result(int64_t row) const { return {totals_[row], sums_[row]}; }

  const KernelSet& kernel_set_;
  const Model& model_;
  const Batch& batch_;
  std::vector<Token> tokens_;
  std::vector<Rows> turns_;  // for each rotary embedding and token: the cosines, then the sines

  int64_t layer_ = 0;
  const AttentionSublayer* sublayer_ = nullptr;
  std::vector<Place> places_;
  std::vector<Query> queries_;
  std::vector<Block> blocks_;
  std::vector<Task> tasks_;
  std::vector<int64_t> first_tasks_;  // of each block, and after the last the number of tasks
  Matrix<int16_t> query_codes_;
  Matrix<WeightTotal> totals_;
  Rows sums_;
};

}  // namespace anyshard
