#include <algorithm>

#include "checks.h"
#include "model.h"

namespace anyshard {
namespace {

// Far more than any model has, and few enough that no sum or product of two overflows.
constexpr int64_t kMaxFeatures = int64_t{1} << 27;

bool is_count(int64_t value) { return 0 <= value && value <= kMaxFeatures; }

void check_counts(const Counts& counts, int64_t ranks) {
  require(std::ssize(counts) == ranks && std::ranges::all_of(counts, is_count) && is_count(total_of(counts)),
          "a split needs a number of features for each rank");
}

void check_linear(const Linear& linear, int64_t inputs, int64_t stacked) {
  require(linear.inputs() == inputs && is_count(linear.outputs()), "a linear layer does not fit its input");
  require(linear.stacked == stacked, "only a mixture has stacks, with one weight for each expert");
  int64_t biases = 0;
  for (const auto& piece : linear.bias) {
    require(stacked == 1 || std::ssize(piece) == linear.outputs(), "a bias does not fit its expert");
    biases += piece.size();
  }
  const bool has_pieces = stacked == 1 || std::ssize(linear.bias) == stacked;
  require(linear.bias.empty() || (has_pieces && biases == stacked * linear.outputs()), "a bias does not fit its layer");
}

void check_norm(const std::optional<Norm>& norm, int64_t width) {
  require(!norm || std::ssize(norm->weight) == width, "a norm has the wrong width");
}

// For o_proj and down_proj.
void check_last_linear(const Model& model, const Linear& linear, const Counts& inner, int64_t stacked) {
  check_counts(inner, model.ranks());
  check_linear(linear, total_of(inner), stacked);
  require(linear.outputs() == model.hidden[model.rank], "the linear layers disagree on the hidden size");
}

void check_embedding(const Model& model, const Embedding& table) {
  const bool is_split = table.rows.size() != 1;
  check_counts(table.rows, is_split ? model.ranks() : 1);
  const int64_t rows = table.rows[is_split ? model.rank : 0], width = model.hidden_size();
  if (table.packed) {
    const Format& f = table.packed->format;
    require(f.n == rows && f.k == width && f.lead == 0, "an embedding has the wrong size");
    require(!table.packed->column_order, "an embedding cannot be permuted");
  } else {
    require(std::ssize(table.floats) == rows * width, "an embedding has the wrong size");
  }
}

void check_attention(const Model& model, const AttentionSublayer& attention) {
  const HeadCounts& heads = attention.heads;
  require(0 < heads.head_dim && heads.head_dim <= kMaxHeadDim, "a head must have from 1 to 512 features");
  require(is_count(heads.query_count) && is_count(heads.kv_count) && is_count(heads.first) &&
              is_count(heads.queries_per_kv) && heads.queries_per_kv > 0 && heads.first < heads.queries_per_kv,
          "the numbers of heads are impossible");
  require(ceil_div(heads.first + heads.query_count, heads.queries_per_kv) == heads.kv_count,
          "the query heads do not fit the KV heads");
  require(heads.head_dim == model.heads().head_dim && heads.kv_count == model.heads().kv_count,
          "the layers differ in their KV heads");
  for (const Linear& linear : attention.qkv_proj) check_linear(linear, model.hidden_size(), 1);
  check_last_linear(model, attention.o_proj, attention.inner, 1);
  require(attention.inner[model.rank] == heads.query_count * heads.head_dim &&
              outputs_of(attention.qkv_proj) == (heads.query_count + 2 * heads.kv_count) * heads.head_dim,
          "the attention's layers disagree on the numbers of heads");
  check_norm(attention.query_norm, heads.head_dim);
  check_norm(attention.key_norm, heads.head_dim);
  if (const auto index = attention.rotary) {
    require(0 <= *index && *index < std::ssize(model.rotaries), "a layer's rotary embedding is missing");
    require(2 * std::ssize(model.rotaries[*index].frequencies) <= heads.head_dim,
            "a rotary embedding is wider than a head");
  }
  require(attention.window.value_or(1) > 0, "a sliding window needs a token");
  require(attention.sinks.empty() || std::ssize(attention.sinks) == heads.query_count, "each head needs one sink");
}

void check_mlp(const Model& model, const MlpSublayer& mlp) {
  const int64_t stacked = mlp.router ? mlp.router->experts : 1;
  if (const auto& router = mlp.router) {
    require(is_count(stacked) && 0 < router->top_k && router->top_k <= stacked,
            "the router chooses an impossible number of experts");
    require(std::ssize(router->weight) == stacked * model.hidden_size(), "the router's weight has the wrong size");
    require(mlp.up_proj.size() == 1, "a mixture needs one stack for its gates and features");
  }
  for (const Linear& linear : mlp.up_proj) check_linear(linear, model.hidden_size(), stacked);
  check_last_linear(model, mlp.down_proj, mlp.inner, stacked);
  require(outputs_of(mlp.up_proj) == mlp.inner[model.rank] * (mlp.gates == Gates::kNone ? 1 : 2),
          "the MLP's layers disagree on its width");
}

}  // namespace

void check(const Model& model) {
  require(0 <= model.rank && model.rank < model.ranks(), "the rank is not one of the model's");
  check_counts(model.hidden, model.ranks());
  const int64_t width = model.hidden_size();
  require(width > 0 && total_of(model.hidden) == width, "the linear layers disagree on the hidden size");
  require(!model.layers.empty(), "a model needs a layer");
  if (model.tokens) check_embedding(model, *model.tokens);
  if (model.positions) check_embedding(model, *model.positions);
  for (const Layer& layer : model.layers) {
    check_attention(model, layer.attention);
    check_mlp(model, layer.mlp);
    check_norm(layer.before_attention, width);
    check_norm(layer.after_attention, width);
    check_norm(layer.before_mlp, width);
    check_norm(layer.after_mlp, width);
  }
  if (const auto& output = model.output) {
    check_counts(output->vocabulary, model.ranks());
    check_linear(output->linear, width, 1);
    require(output->linear.outputs() == output->vocabulary[model.rank], "the output layer does not fit the vocabulary");
  }
}

}  // namespace anyshard
