#include "step.h"

#include <algorithm>
#include <numeric>

#include "context.h"

namespace anyshard {
namespace {

// Takes the residual stream from the embeddings, through the blocks, to the logits.
class Step : StepContext {
 public:
  Step(const KernelSet& kernel_set, const Model& model, const Batch& batch, const AllGather& all_gather)
      : StepContext(kernel_set, model, batch, all_gather) {}

  void run(float* out) {
    free_stale_scratch();
    model.tokens ? embed() : read_residual(batch.embeddings, batch.rows());
    run_blocks();
    model.is_whole() ? finish(out) : write(residual_, out);
  }

  void read_residual(const float* values, int64_t rows) {
    residual_.resize(rows, model.hidden_size());
    std::copy_n(values, rows * residual_.width(), residual_[0]);
  }

  void finish(float* out) {
    normalize(model.final_norm);
    if (model.output) compute_logits(*model.output);
    write(model.output ? wide : normed, out);
  }

 private:
  void write(const Rows& rows, float* out) const {
    for_each_row(kernel_set, rows, [&](int64_t row) { std::copy(rows[row], rows[row + 1], out + row * rows.width()); });
  }

  void embed() {
    if (batch.embeddings) {
      read_residual(batch.embeddings, batch.rows());
    } else {
      residual_.resize(batch.rows(), model.hidden_size());
      std::fill(residual_[0], residual_[residual_.count()], 0.0f);
      add_embeddings(*model.tokens, batch.tokens);
    }
    for (float& value : std::span(residual_[0], residual_[residual_.count()])) value *= model.input_scale;
    if (model.positions) add_embeddings(*model.positions, batch.positions);
  }

  // Each rank reads the rows that it has. In order of their ids, those lie end to end once they are gathered.
  void add_embeddings(const Embedding& table, const std::vector<int64_t>& ids) {
    std::vector<int64_t> order(ids.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](int64_t row) { return ids[row]; });
    Counts counts(table.rows.size());
    int64_t owner = 0, end = table.rows[0];
    for (const int64_t row : order) {
      while (ids[row] >= end) end += table.rows[++owner];
      ++counts[owner];
    }
    const int64_t rank = counts.size() == 1 ? 0 : model.rank, width = residual_.width();
    const int64_t first = start_of(counts, rank), first_id = start_of(table.rows, rank);
    update.resize(counts[rank], width);
    for_each_row(kernel_set, update, [&](int64_t i) {
      table.read_row(*kernel_set.kernels, ids[order[first + i]] - first_id, width, update[i]);
    });
    gatherer.gather_rows(update, counts);
    for_each_row(kernel_set, update, [&](int64_t i) {
      std::transform(update[i], update[i + 1], residual_[order[i]], residual_[order[i]], std::plus());
    });
  }

  // Of most tokens of a prefill, nothing reads more from the last block with state than their keys and values.
  void run_blocks() {
    const int64_t cache_layers = batch.cache->layers();
    if (model.has_last_layer && cache_layers == 0) keep_output_rows();
    if (!model.blocks.empty()) normalize(model.blocks.front().norm);
    for (const ResidualBlock& each : model.blocks) {
      const bool has_state = each.block->state().has_value();
      outputs_only = model.has_last_layer && has_state && cache_layer + 1 == cache_layers;
      each.block->run(*this);
      if (outputs_only) keep_output_rows();
      add_update(each, &each == &model.blocks.back() ? nullptr : &(&each + 1)->norm);
      cache_layer += has_state;
    }
  }

  void keep_output_rows() {
    int64_t end = 0, kept = 0;
    for (const Segment& segment : batch.segments) {
      end += segment.count;
      if (const int64_t first = end - segment.outputs; first != kept) {
        std::copy(residual_[first], residual_[end], residual_[kept]);
      }
      kept += segment.outputs;
    }
    residual_.resize(kept, residual_.width());
  }

  void normalize(const Norm& norm) {
    normed.resize(residual_.count(), residual_.width());
    for_each_row(kernel_set, normed,
                 [&](int64_t row) { kernel_set.kernels->normalize(norm, residual_[row], normed[row]); });
  }

  // residual += scale * post_norm(update), of which each rank has computed some columns. While a row is in the cache,
  // it is normalized for the next block too.
  void add_update(const ResidualBlock& block, const Norm* next_norm) {
    gatherer.gather_columns(update, model.hidden);
    normed.resize(residual_.count(), residual_.width());
    for_each_row(kernel_set, residual_, [&, &kernels = *kernel_set.kernels](int64_t row) {
      if (block.post_norm) kernels.normalize(*block.post_norm, update[row], update[row]);
      kernels.add_scaled(update[row], block.scale, residual_[row], residual_.width());
      if (next_norm) kernels.normalize(*next_norm, residual_[row], normed[row]);
    });
  }

  void compute_logits(const OutputLayer& output) {
    project({&output.linear, 1}, normed, wide);
    if (output.divisor != 1 || output.softcap != 0) {
      for_each_row(kernel_set, wide, [&, divisor = output.divisor](int64_t row) {
        for (float& logit : std::span(wide[row], wide.width())) logit /= divisor;
        if (output.softcap != 0) kernel_set.kernels->soft_cap(wide[row], wide.width(), output.softcap);
      });
    }
    gatherer.gather_columns(wide, output.vocabulary);
  }

  Rows residual_;
};

}  // namespace

void run_step(const KernelSet& kernel_set, int64_t threads, const Model& model, const Batch& batch,
              const AllGather& all_gather, float* out) {
  kernel_set.with_team(threads, [&](const KernelSet& team) { Step(team, model, batch, all_gather).run(out); });
}

void finish_step(const KernelSet& kernel_set, int64_t threads, const Model& model, const float* residual, int64_t rows,
                 const AllGather& all_gather, float* out) {
  kernel_set.with_team(threads, [&](const KernelSet& team) {
    const Batch no_tokens{};
    Step step(team, model, no_tokens, all_gather);
    step.read_residual(residual, rows);
    step.finish(out);
  });
}

}  // namespace anyshard
