// Causal self-attention over the paged KV cache, with grouped queries.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "decoder/context.h"

namespace anyshard {
namespace {

constexpr int64_t kSpanTokens = kSpanTiles * kTileTokens;
constexpr float kLog2E = std::numbers::log2e_v<float>;
// With fewer blocks than this for each thread, each span is a task of its own.
constexpr int64_t kBlocksPerThread = 8;

// This rank's heads. Query head i reads KV head (first + i) / queries_per_kv.
struct HeadCounts {
  int64_t head_dim;
  int64_t query_count;
  int64_t kv_count;
  int64_t queries_per_kv;
  int64_t first;
};

struct AttentionBlock final : Block {
  HeadCounts heads;
  Projection qkv_proj;  // gives all queries, then all keys, then all values
  Linear o_proj;
  Counts inner;  // the inputs of o_proj
  std::optional<Norm> query_norm, key_norm;
  std::optional<int64_t> rope;    // an index into the model's
  std::optional<int64_t> window;  // how many tokens a query sees, itself included
  float scaling;
  float softcap;     // 0 for none
  FloatArray sinks;  // none, or a score for each query head, of a token whose value is zero

  explicit AttentionBlock(Fields& fields)
      : heads{.head_dim = fields.required<int64_t>("head_dim"),
              .query_count = fields.required<int64_t>("query_heads"),
              .kv_count = fields.required<int64_t>("kv_heads"),
              .queries_per_kv = fields.required<int64_t>("queries_per_kv"),
              .first = fields.required<int64_t>("first_head")},
        qkv_proj(fields.required<Projection>("qkv_proj")),
        o_proj(fields.required<Linear>("o_proj")),
        inner(fields.required<Counts>("inner")),
        query_norm(fields.optional<Norm>("query_norm")),
        key_norm(fields.optional<Norm>("key_norm")),
        rope(fields.optional<int64_t>("rope")),
        window(fields.optional<int64_t>("window")),
        scaling(fields.required<float>("scaling")),
        softcap(fields.optional<float>("softcap").value_or(0)),
        sinks(fields.optional<FloatArray>("sinks").value_or(FloatArray())) {}

  void check(const Model& model) const override;
  std::optional<KvShape> state() const override { return KvShape{heads.kv_count, heads.head_dim}; }
  void run(StepContext& step) const override;
};

[[maybe_unused]] const bool kIsRegistered = register_block<AttentionBlock>("attention");

// From the outputs of qkv_proj to the inputs of o_proj. One serves all attention blocks of a step.
class BatchAttention {
 public:
  explicit BatchAttention(const StepContext& step);

  // Caches all the new keys and values, and overwrites `qkv`.
  void run(const AttentionBlock& attention, const Rows& qkv, Rows& out);

 private:
  // The new tokens of a sequence that lie in one page.
  struct PageRun {
    const Segment* segment;
    int64_t first_row, first_slot, count;
  };

  // Up to kMaxQueries queries of one sequence that read one KV head.
  struct QueryBlock {
    const Segment* segment;
    int64_t kv_head, first_query, count;
    int64_t first_span, end_span;
  };

  // Some spans of a block, and the first of the rows that take their result.
  struct Task {
    int64_t block, first_span, end_span, result;
  };

  // Where a query's result goes.
  struct Place {
    int64_t head, out_row;
  };

  void plan_blocks(bool outputs_only);
  void plan_tasks();
  void prepare_head(int64_t row, const std::optional<Norm>& norm, float* head) const;
  void round_heads(const Rows& qkv, const PageRun& run, int64_t kv_head);
  std::pair<int64_t, int64_t> query_heads_of(int64_t kv_head) const;
  CachedHead cached_head(const QueryBlock& block, int64_t first_span) const;
  void attend(const Task& task) const;
  void finish(int64_t block, const Rows& out) const;
  PartialAttention result(int64_t row) const { return {totals_[row], sums_[row]}; }

  const StepContext& step_;
  const KernelSet& kernel_set_;
  const Batch& batch_;
  std::vector<PageRun> runs_;

  int64_t layer_ = 0;
  const AttentionBlock* attention_ = nullptr;
  std::vector<Place> places_;
  std::vector<Query> queries_;
  Matrix<int64_t> first_queries_;  // of each row for each KV head, or -1 if the row needs no result
  std::vector<QueryBlock> blocks_;
  std::vector<Task> tasks_;
  std::vector<int64_t> first_tasks_;  // of each block, and after the last the number of tasks
  Matrix<int16_t> query_codes_;
  Matrix<WeightTotal> totals_;
  Rows sums_;
};

void AttentionBlock::check(const Model& model) const {
  require(0 < heads.head_dim && heads.head_dim <= kMaxHeadDim, "a head must have from 1 to 512 features");
  require(is_count(heads.query_count) && is_count(heads.kv_count) && is_count(heads.first) &&
              is_count(heads.queries_per_kv) && heads.queries_per_kv > 0 && heads.first < heads.queries_per_kv,
          "the numbers of heads are impossible");
  require(ceil_div(heads.first + heads.query_count, heads.queries_per_kv) == heads.kv_count,
          "the query heads do not fit the KV heads");
  for (const Linear& linear : qkv_proj) check_linear(linear, model.hidden_size(), 1);
  check_last_linear(model, o_proj, inner, 1);
  require(inner[model.rank] == heads.query_count * heads.head_dim &&
              outputs_of(qkv_proj) == (heads.query_count + 2 * heads.kv_count) * heads.head_dim,
          "the attention's layers disagree on the numbers of heads");
  check_norm(query_norm, heads.head_dim);
  check_norm(key_norm, heads.head_dim);
  if (rope) {
    require(0 <= *rope && *rope < std::ssize(model.ropes), "a block's RoPE is missing");
    require(2 * std::ssize(model.ropes[*rope].frequencies) <= heads.head_dim, "a RoPE is wider than a head");
  }
  require(window.value_or(1) > 0, "a sliding window needs a token");
  require(sinks.empty() || std::ssize(sinks) == heads.query_count, "each head needs one sink");
}

void AttentionBlock::run(StepContext& step) const {
  step.project(qkv_proj, step.normed, step.wide);
  step.scratch<BatchAttention>().run(*this, step.wide, step.inner);
  step.gatherer.gather_columns(step.inner, inner);
  step.project({&o_proj, 1}, step.inner, step.update);
}

BatchAttention::BatchAttention(const StepContext& step)
    : step_(step), kernel_set_(step.kernel_set), batch_(step.batch) {
  int64_t row = 0;
  for (const Segment& segment : batch_.segments) {
    for (int64_t slot = segment.first_slot, end = slot + segment.count; slot < end;) {
      const int64_t count = least(end - slot, kTileTokens - slot % kTileTokens);
      runs_.push_back({&segment, row, slot, count});
      row += count, slot += count;
    }
  }
}

void BatchAttention::run(const AttentionBlock& attention, const Rows& qkv, Rows& out) {
  layer_ = step_.cache_layer;
  attention_ = &attention;
  const bool outputs_only = step_.outputs_only;
  int64_t out_rows = 0;
  for (const Segment& segment : batch_.segments) out_rows += outputs_only ? segment.outputs : segment.count;
  out.resize(out_rows, attention_->heads.query_count * attention_->heads.head_dim);

  plan_blocks(outputs_only);
  plan_tasks();
  // A task has a tile to itself, and a thread has the rows that it has just projected.
  const int64_t kv_heads = attention_->heads.kv_count;
  kernel_set_.run(std::ssize(runs_) * kv_heads, ceil_div(8 * std::ssize(runs_) + 1, qkv.count() + 1),
                  [&](int64_t task) { round_heads(qkv, runs_[task / kv_heads], task % kv_heads); });
  if (tasks_.size() == blocks_.size()) {
    kernel_set_.run(std::ssize(tasks_), 1, [&](int64_t task) {
      attend(tasks_[task]);
      finish(task, out);
    });
    return;
  }
  kernel_set_.run(std::ssize(tasks_), 1, [&](int64_t task) { attend(tasks_[task]); });
  kernel_set_.run(std::ssize(blocks_), 4, [&](int64_t block) { finish(block, out); });
}

void BatchAttention::prepare_head(int64_t row, const std::optional<Norm>& norm, float* head) const {
  if (norm) kernel_set_.kernels->normalize(*norm, head, head);
  if (const auto index = attention_->rope) step_.rope_tables[*index].rotate(*kernel_set_.kernels, row, head);
}

std::pair<int64_t, int64_t> BatchAttention::query_heads_of(int64_t kv_head) const {
  const HeadCounts& heads = attention_->heads;
  return {std::max<int64_t>(0, kv_head * heads.queries_per_kv - heads.first),
          least(heads.query_count, (kv_head + 1) * heads.queries_per_kv - heads.first)};
}

// Caches the keys and values, and rounds the queries that read them.
void BatchAttention::round_heads(const Rows& qkv, const PageRun& run, int64_t kv_head) {
  const HeadCounts& heads = attention_->heads;
  const Kernels& kernels = *kernel_set_.kernels;
  const TileFormat format = batch_.cache->format(layer_);
  char* tile = run.segment->pages[run.first_slot / kTileTokens] + batch_.cache->tile_offset(layer_, kv_head);
  const auto [first_head, end_head] = query_heads_of(kv_head);
  for (int64_t i = 0, row = run.first_row; i < run.count; ++i, ++row) {
    float* key = qkv[row] + (heads.query_count + kv_head) * heads.head_dim;
    prepare_head(row, attention_->key_norm, key);
    kernels.write_slot({heads.head_dim, format, tile, run.first_slot % kTileTokens + i}, key,
                       key + heads.kv_count * heads.head_dim);
    int64_t query = first_queries_[row][kv_head];
    for (int64_t head = first_head; query >= 0 && head < end_head; ++head, ++query) {
      float* own = qkv[row] + head * heads.head_dim;
      prepare_head(row, attention_->query_norm, own);
      const float step = kernels.round_query(own, heads.head_dim, format.width, query_codes_[query]);
      queries_[query].scale = step * (attention_->scaling * kLog2E);
    }
  }
}

void BatchAttention::plan_blocks(bool outputs_only) {
  const HeadCounts& heads = attention_->heads;
  places_.clear();
  queries_.clear();
  blocks_.clear();
  first_queries_.resize(batch_.rows(), heads.kv_count);
  std::fill(first_queries_[0], first_queries_[batch_.rows()], -1);
  int64_t end_row = 0, out_row = 0;
  for (const Segment& segment : batch_.segments) {
    const int64_t count = outputs_only ? segment.outputs : segment.count;
    end_row += segment.count;
    for (int64_t kv_head = 0; kv_head < heads.kv_count; ++kv_head) {
      const auto [first_head, end_head] = query_heads_of(kv_head);
      const int64_t first_query = std::ssize(queries_);
      for (int64_t i = 0; i < count; ++i) {
        const int64_t end = segment.first_slot + segment.count - count + i + 1;
        first_queries_[end_row - count + i][kv_head] = std::ssize(queries_);
        for (int64_t head = first_head; head < end_head; ++head) {
          places_.push_back({head, out_row + i});
          queries_.push_back({.scale = 0, .begin = end - least(end, attention_->window.value_or(end)), .end = end});
        }
      }
      // The latest tokens come first, as they take longest.
      for (int64_t end = std::ssize(queries_); end > first_query; end -= kMaxQueries) {
        const int64_t first = std::max(first_query, end - kMaxQueries);
        blocks_.push_back({&segment, kv_head, first, end - first, queries_[first].begin / kSpanTokens,
                           ceil_div(queries_[end - 1].end, kSpanTokens)});
      }
    }
    out_row += count;
  }
  query_codes_.resize(std::ssize(queries_), batch_.cache->format(layer_).width);
}

// Merging one span into an empty result only copies it, so the bits do not depend on the tasks.
void BatchAttention::plan_tasks() {
  const int64_t threads = kernel_set_.team->threads();
  const bool divides_blocks = threads > 1 && std::ssize(blocks_) < kBlocksPerThread * threads;
  tasks_.clear();
  first_tasks_.assign(1, 0);
  int64_t results = 0;
  for (int64_t index = 0; index < std::ssize(blocks_); ++index) {
    const QueryBlock& block = blocks_[index];
    const int64_t spans = divides_blocks ? 1 : block.end_span - block.first_span;
    for (int64_t span = block.first_span; span < block.end_span; span += spans, results += block.count) {
      tasks_.push_back({index, span, span + spans, results});
    }
    first_tasks_.push_back(std::ssize(tasks_));
  }
  totals_.resize(results, 1);
  sums_.resize(results, batch_.cache->format(layer_).width);
}

CachedHead BatchAttention::cached_head(const QueryBlock& block, int64_t first_span) const {
  const auto pages = std::span(block.segment->pages).subspan(first_span * kSpanTiles);
  return {pages.data(), std::ssize(pages), batch_.cache->tile_offset(layer_, block.kv_head)};
}

void BatchAttention::attend(const Task& task) const {
  const QueryBlock& block = blocks_[task.block];
  std::fill_n(totals_[task.result], block.count, WeightTotal{});
  std::fill(sums_[task.result], sums_[task.result + block.count], 0.0f);
  const Segment& segment = *block.segment;
  const QueryBlock& next = blocks_[least(task.block + 1, std::ssize(blocks_) - 1)];
  const Attention attention{.format = batch_.cache->format(layer_),
                            .head = cached_head(block, 0),
                            .next_head = cached_head(next, next.first_span),
                            .unmasked = segment.unmasked.empty() ? nullptr : segment.unmasked.data(),
                            .softcap = attention_->softcap * kLog2E,
                            .count = block.count,
                            .queries = &queries_[block.first_query],
                            .query_codes = query_codes_[block.first_query],
                            .result = result(task.result)};
  for (int64_t span = task.first_span; span < task.end_span; ++span) kernel_set_.kernels->attend(attention, span);
}

void BatchAttention::finish(int64_t block, const Rows& out) const {
  const int64_t head_dim = attention_->heads.head_dim, first_task = first_tasks_[block];
  for (int64_t query = 0; query < blocks_[block].count; ++query) {
    const PartialAttention whole = result(tasks_[first_task].result + query);
    for (int64_t task = first_task + 1; task < first_tasks_[block + 1]; ++task) {
      kernel_set_.kernels->merge(whole, result(tasks_[task].result + query), sums_.width());
    }
    const Place& place = places_[blocks_[block].first_query + query];
    float total = whole.weights->total;
    if (!attention_->sinks.empty())
      total += std::exp2(double{attention_->sinks[place.head] * kLog2E} - whole.weights->largest);
    // A query that sees no token gives zeros, as in torch.
    const float factor = total == 0 ? 0 : 1 / (total * largest_value_code(batch_.cache->format(layer_).bits));
    float* head = out[place.out_row] + place.head * head_dim;
    for (int64_t i = 0; i < head_dim; ++i) head[i] = whole.sums[i] * factor;
  }
}

}  // namespace
}  // namespace anyshard
