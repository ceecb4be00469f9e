#include "attention.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace anyshard {
namespace {

constexpr int64_t kSpanTokens = kSpanTiles * kTileTokens;
constexpr float kLog2E = std::numbers::log2e_v<float>;
// With fewer blocks than this for each thread, each span is a task of its own.
constexpr int64_t kBlocksPerThread = 8;

void fill_turns(const Rotary& rotary, int64_t position, float* out) {
  const int64_t half = std::ssize(rotary.frequencies);
  for (int64_t i = 0; i < half; ++i) {
    // The angle is a float, as in transformers. The rest is in doubles, so that C libraries agree once it is rounded.
    const double angle = static_cast<float>(position) * rotary.frequencies[i];
    out[i] = std::cos(angle) * rotary.scale;
    out[half + i] = std::sin(angle) * rotary.scale;
  }
}

void turn(float* head, const float* turns, int64_t half) {
  for (int64_t i = 0; i < half; ++i) {
    const float a = head[i], b = head[half + i], cos = turns[i], sin = turns[half + i];
    head[i] = a * cos - b * sin;
    head[half + i] = b * cos + a * sin;
  }
}

}  // namespace

BatchAttention::BatchAttention(const KernelSet& kernel_set, const Model& model, const Batch& batch)
    : kernel_set_(kernel_set), model_(model), batch_(batch) {
  for (const Segment& segment : batch.segments) {
    for (int64_t i = 0; i < segment.count; ++i) tokens_.push_back({&segment, segment.first_slot + i});
  }
  for (const Rotary& rotary : model.rotaries) {
    Rows& turns = turns_.emplace_back();
    turns.resize(batch.rows(), 2 * std::ssize(rotary.frequencies));
    kernel_set.run(batch.rows(), 8, [&](int64_t row) { fill_turns(rotary, batch.positions[row], turns[row]); });
  }
}

void BatchAttention::run(int64_t layer, const Rows& qkv, bool outputs_only, Rows& out) {
  layer_ = layer;
  sublayer_ = &model_.layers[layer].attention;
  int64_t out_rows = 0;
  for (const Segment& segment : batch_.segments) out_rows += outputs_only ? segment.outputs : segment.count;
  out.resize(out_rows, sublayer_->heads.query_count * sublayer_->heads.head_dim);

  cache_keys_and_values(qkv);
  plan_blocks(outputs_only);
  plan_tasks();
  round_queries(qkv);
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
  if (norm) norm->apply(head, head);
  if (const auto index = sublayer_->rotary) turn(head, turns_[*index][row], turns_[*index].width() / 2);
}

void BatchAttention::cache_keys_and_values(const Rows& qkv) const {
  const HeadCounts& heads = sublayer_->heads;
  // A head's tokens are neighbours, so that two threads seldom write to one tile.
  kernel_set_.run(heads.kv_count * qkv.count(), 8, [&](int64_t task) {
    const int64_t head = task / qkv.count(), row = task % qkv.count();
    float* key = qkv[row] + (heads.query_count + head) * heads.head_dim;
    prepare_head(row, sublayer_->key_norm, key);
    const auto [segment, slot] = tokens_[row];
    char* tile = segment->pages[slot / kTileTokens] + batch_.cache.tile_offset(layer_, head);
    Slot{heads.head_dim, batch_.cache.format(layer_), tile, slot % kTileTokens}.write(
        key, key + heads.kv_count * heads.head_dim);
  });
}

void BatchAttention::plan_blocks(bool outputs_only) {
  const HeadCounts& heads = sublayer_->heads;
  places_.clear();
  queries_.clear();
  blocks_.clear();
  int64_t end_row = 0, out_row = 0;
  for (const Segment& segment : batch_.segments) {
    const int64_t count = outputs_only ? segment.outputs : segment.count;
    end_row += segment.count;
    for (int64_t kv_head = 0; kv_head < heads.kv_count; ++kv_head) {
      const int64_t first_head = std::max<int64_t>(0, kv_head * heads.queries_per_kv - heads.first);
      const int64_t end_head = least(heads.query_count, (kv_head + 1) * heads.queries_per_kv - heads.first);
      const int64_t first_query = std::ssize(queries_);
      for (int64_t i = 0; i < count; ++i) {
        const int64_t row = end_row - count + i, end = tokens_[row].slot + 1;
        for (int64_t head = first_head; head < end_head; ++head) {
          places_.push_back({row, head, out_row + i});
          queries_.push_back({.scale = 0, .begin = end - least(end, sublayer_->window.value_or(end)), .end = end});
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
}

// Merging one span into an empty result only copies it, so the bits do not depend on the tasks.
void BatchAttention::plan_tasks() {
  const int64_t threads = kernel_set_.team->threads();
  const bool divides_blocks = threads > 1 && std::ssize(blocks_) < kBlocksPerThread * threads;
  tasks_.clear();
  first_tasks_.assign(1, 0);
  int64_t results = 0;
  for (int64_t index = 0; index < std::ssize(blocks_); ++index) {
    const Block& block = blocks_[index];
    const int64_t spans = divides_blocks ? 1 : block.end_span - block.first_span;
    for (int64_t span = block.first_span; span < block.end_span; span += spans, results += block.count) {
      tasks_.push_back({index, span, span + spans, results});
    }
    first_tasks_.push_back(std::ssize(tasks_));
  }
  totals_.resize(results, 1);
  sums_.resize(results, batch_.cache.format(layer_).width);
}

void BatchAttention::round_queries(const Rows& qkv) {
  const int64_t head_dim = sublayer_->heads.head_dim;
  query_codes_.resize(std::ssize(queries_), batch_.cache.format(layer_).width);
  kernel_set_.run(std::ssize(queries_), 32, [&](int64_t query) {
    float* head = qkv[places_[query].row] + places_[query].head * head_dim;
    prepare_head(places_[query].row, sublayer_->query_norm, head);
    queries_[query].scale = round_to_length(head, head_dim, query_codes_[query]) * (sublayer_->scaling * kLog2E);
    std::fill(query_codes_[query] + head_dim, query_codes_[query + 1], 0);
  });
}

void BatchAttention::attend(const Task& task) const {
  const Block& block = blocks_[task.block];
  std::fill_n(totals_[task.result], block.count, WeightTotal{});
  std::fill(sums_[task.result], sums_[task.result + block.count], 0.0f);
  const Segment& segment = *block.segment;
  const Attention attention{.format = batch_.cache.format(layer_),
                            .pages = segment.pages.data(),
                            .page_count = std::ssize(segment.pages),
                            .tile_offset = batch_.cache.tile_offset(layer_, block.kv_head),
                            .unmasked = segment.unmasked.empty() ? nullptr : segment.unmasked.data(),
                            .softcap = sublayer_->softcap * kLog2E,
                            .count = block.count,
                            .queries = &queries_[block.first_query],
                            .query_codes = query_codes_[block.first_query],
                            .result = result(task.result)};
  for (int64_t span = task.first_span; span < task.end_span; ++span) kernel_set_.kernels->attend(attention, span);
}

void BatchAttention::finish(int64_t block, const Rows& out) const {
  const int64_t head_dim = sublayer_->heads.head_dim, first_task = first_tasks_[block];
  for (int64_t query = 0; query < blocks_[block].count; ++query) {
    const PartialAttention whole = result(tasks_[first_task].result + query);
    for (int64_t task = first_task + 1; task < first_tasks_[block + 1]; ++task) {
      kernel_set_.kernels->merge(whole, result(tasks_[task].result + query), sums_.width());
    }
    const Place& place = places_[blocks_[block].first_query + query];
    float total = whole.weights->total;
    if (!sublayer_->sinks.empty())
      total += std::exp2(double{sublayer_->sinks[place.head] * kLog2E} - whole.weights->largest);
    // A query that sees no token gives zeros, as in torch.
    const float factor = total == 0 ? 0 : 1 / (total * largest_value_code(batch_.cache.format(layer_).bits));
    float* head = out[place.out_row] + place.head * head_dim;
    for (int64_t i = 0; i < head_dim; ++i) head[i] = whole.sums[i] * factor;
  }
}

}  // namespace anyshard
