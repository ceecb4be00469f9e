#include "step.h"

#include <algorithm>
#include <numeric>

#include "attention.h"
#include "router.h"

namespace anyshard {
namespace {

class Step {
 public:
  Step(const KernelSet& kernel_set, const Model& model, const Batch& batch, const AllGather& all_gather)
      : kernel_set_(kernel_set),
        model_(model),
        batch_(batch),
        gatherer_(kernel_set, all_gather),
        attention_(kernel_set, model, batch) {}

  void run(float* out) {
    model_.tokens ? embed() : read_residual(batch_.embeddings, batch_.rows());
    for (int64_t index = 0; index < std::ssize(model_.layers); ++index) run_layer(index);
    model_.is_whole() ? finish(out) : write(residual_, out);
  }

  void read_residual(const float* values, int64_t rows) {
    residual_.resize(rows, model_.hidden_size());
    std::copy_n(values, rows * residual_.width(), residual_[0]);
  }

  void finish(float* out) {
    normalize(model_.final_norm);
    if (model_.output) compute_logits(*model_.output);
    write(model_.output ? wide_ : normed_, out);
  }

 private:
  void write(const Rows& rows, float* out) const {
    for_each_row(kernel_set_, rows,
                 [&](int64_t row) { std::copy(rows[row], rows[row + 1], out + row * rows.width()); });
  }

  void embed() {
    if (batch_.embeddings) {
      read_residual(batch_.embeddings, batch_.rows());
    } else {
      residual_.resize(batch_.rows(), model_.hidden_size());
      std::fill(residual_[0], residual_[residual_.count()], 0.0f);
      add_embeddings(*model_.tokens, batch_.tokens);
    }
    for (float& value : std::span(residual_[0], residual_[residual_.count()])) value *= model_.input_scale;
    if (model_.positions) add_embeddings(*model_.positions, batch_.positions);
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
    const int64_t rank = counts.size() == 1 ? 0 : model_.rank, width = residual_.width();
    const int64_t first = start_of(counts, rank), first_id = start_of(table.rows, rank);
    update_.resize(counts[rank], width);
    for_each_row(kernel_set_, update_,
                 [&](int64_t i) { table.read_row(ids[order[first + i]] - first_id, width, update_[i]); });
    gatherer_.gather_rows(update_, counts);
    for_each_row(kernel_set_, update_, [&](int64_t i) {
      std::transform(update_[i], update_[i + 1], residual_[order[i]], residual_[order[i]], std::plus());
    });
  }

  void run_layer(int64_t index) {
    const Layer& layer = model_.layers[index];
    // Of most of a prompt's tokens, nothing reads more from the last layer than their keys and values.
    const bool is_last = model_.has_last_layer && index + 1 == std::ssize(model_.layers);
    normalize(layer.before_attention);
    project(layer.attention.qkv_proj, normed_, wide_);
    attention_.run(index, wide_, is_last, inner_);
    if (is_last) keep_output_rows();
    gatherer_.gather_columns(inner_, layer.attention.inner);
    project({&layer.attention.o_proj, 1}, inner_, update_);
    add_update(layer.after_attention, layer.scale);

    normalize(layer.before_mlp);
    layer.mlp.router ? run_mixture(layer.mlp) : run_mlp(layer.mlp);
    add_update(layer.after_mlp, layer.scale);
  }

  void keep_output_rows() {
    int64_t end = 0, kept = 0;
    for (const Segment& segment : batch_.segments) {
      end += segment.count;
      if (const int64_t first = end - segment.outputs; first != kept) {
        std::copy(residual_[first], residual_[end], residual_[kept]);
      }
      kept += segment.outputs;
    }
    residual_.resize(kept, residual_.width());
  }

  void normalize(const Norm& norm) {
    normed_.resize(residual_.count(), residual_.width());
    for_each_row(kernel_set_, normed_, [&](int64_t row) { norm.apply(residual_[row], normed_[row]); });
  }

  // residual += scale * norm(update), of which each rank has computed some columns
  void add_update(const std::optional<Norm>& norm, float scale) {
    gatherer_.gather_columns(update_, model_.hidden);
    for_each_row(kernel_set_, residual_, [&, scale](int64_t row) {
      float *sum = residual_[row], *update = update_[row];
      if (norm) norm->apply(update, update);
      for (int64_t i = 0; i < residual_.width(); ++i) sum[i] += scale * update[i];
    });
  }

  void project(std::span<const Linear> linears, const Rows& x, Rows& out) {
    int64_t width = 0;
    for (const Linear& linear : linears) width += linear.outputs();
    out.resize(x.count(), width);
    if (x.count() == 0) return;
    matmuls_.clear();
    float* first = out[0];
    for (const Linear& linear : linears) {
      matmuls_.push_back({.weight = linear.weight,
                          .bias = nullptr,
                          .is_bfloat16 = false,
                          .x = x[0],
                          .m = x.count(),
                          .out = first,
                          .out_stride = width});
      first += linear.outputs();
    }
    kernel_set_.multiply(matmuls_);
    if (std::ranges::all_of(linears, [](const Linear& linear) { return linear.bias.empty(); })) return;
    for_each_row(kernel_set_, out, [&](int64_t row) {
      float* own = out[row];
      for (const Linear& linear : linears) {
        linear.add_bias(own);
        own += linear.outputs();
      }
    });
  }

  // Row i of `out` is row rows[i] of x, through the weight of experts[i].
  void project_by_expert(const Linear& stack, const Rows& x, std::span<const int64_t> rows,
                         std::span<const int64_t> experts, Rows& out) {
    out.resize(std::ssize(rows), stack.outputs());
    kernel_set_.multiply_grouped({stack.weight, x[0], rows, experts, out[0]});
    if (stack.bias.empty()) return;
    for_each_row(kernel_set_, out, [&](int64_t row) { stack.add_bias(out[row], experts[row]); });
  }

  // From this rank's outputs of up_proj to all inputs of down_proj.
  void activate(const MlpSublayer& mlp) {
    const int64_t width = mlp.inner[model_.rank];
    inner_.resize(wide_.count(), width);
    for_each_row(kernel_set_, wide_, [&](int64_t row) {
      float *gates = wide_[row], *factors = mlp.gates == Gates::kHalves ? gates + width : nullptr;
      if (mlp.gates == Gates::kPairs) {
        factors = inner_[row];
        for (int64_t i = 0; i < width; ++i) {
          factors[i] = gates[2 * i + 1];
          gates[i] = gates[2 * i];
        }
      }
      kernel_set_.kernels->activate(mlp.activation, gates, factors, inner_[row], width);
    });
    gatherer_.gather_columns(inner_, mlp.inner);
  }

  void run_mlp(const MlpSublayer& mlp) {
    project(mlp.up_proj, normed_, wide_);
    activate(mlp);
    project({&mlp.down_proj, 1}, inner_, update_);
  }

  void run_mixture(const MlpSublayer& mlp) {
    const Routes routes = route(kernel_set_, *mlp.router, normed_);
    project_by_expert(mlp.up_proj.front(), normed_, routes.rows, routes.experts, wide_);
    activate(mlp);
    std::vector<int64_t> each_pair(routes.rows.size());
    std::iota(each_pair.begin(), each_pair.end(), 0);
    project_by_expert(mlp.down_proj, inner_, each_pair, routes.experts, wide_);

    const int64_t top_k = mlp.router->top_k, width = wide_.width();
    update_.resize(normed_.count(), width);
    for_each_row(kernel_set_, update_, [&](int64_t row) {
      float* sum = update_[row];
      std::fill_n(sum, width, 0.0f);
      for (const int64_t pair : std::span(routes.pairs_of_rows).subspan(row * top_k, top_k)) {
        const float weight = routes.weights[pair], *output = wide_[pair];
        for (int64_t i = 0; i < width; ++i) sum[i] += weight * output[i];
      }
    });
  }

  void compute_logits(const OutputLayer& output) {
    project({&output.linear, 1}, normed_, wide_);
    if (output.divisor != 1 || output.softcap != 0) {
      for_each_row(kernel_set_, wide_, [&, divisor = output.divisor](int64_t row) {
        for (float& logit : std::span(wide_[row], wide_.width())) logit /= divisor;
        if (output.softcap != 0) kernel_set_.kernels->soft_cap(wide_[row], wide_.width(), output.softcap);
      });
    }
    gatherer_.gather_columns(wide_, output.vocabulary);
  }

  const KernelSet& kernel_set_;
  const Model& model_;
  const Batch& batch_;
  Gatherer gatherer_;
  BatchAttention attention_;
  // A sublayer goes from the residual stream through each of these in turn, and back.
  Rows residual_, normed_, wide_, inner_, update_;
  std::vector<Matmul> matmuls_;
};

void with_team(const KernelSet& kernel_set, int64_t threads, const std::function<void(const KernelSet&)>& work) {
  Team::gather(kernel_set.parallel_for, threads,
               [&](Team& team) { work({kernel_set.kernels, kernel_set.parallel_for, &team}); });
}

}  // namespace

void run_step(const KernelSet& kernel_set, int64_t threads, const Model& model, const Batch& batch,
              const AllGather& all_gather, float* out) {
  with_team(kernel_set, threads, [&](const KernelSet& team) { Step(team, model, batch, all_gather).run(out); });
}

void finish_step(const KernelSet& kernel_set, int64_t threads, const Model& model, const float* residual, int64_t rows,
                 const AllGather& all_gather, float* out) {
  with_team(kernel_set, threads, [&](const KernelSet& team) {
    const Batch no_tokens{};
    Step step(team, model, no_tokens, all_gather);
    step.read_residual(residual, rows);
    step.finish(out);
  });
}

}  // namespace anyshard
