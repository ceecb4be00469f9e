// A mixture of experts. The router takes those with the highest scores, and weighs them by the softmax of the scores.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "feed_forward.h"
#include "sum_of.h"

namespace anyshard {
namespace {

// Moves the experts with the highest scores to the front. The standard sorts are undefined if a score is NaN.
void select_best(std::span<int64_t> experts, const float* scores, int64_t count) {
  for (int64_t place = 0; place < count; ++place) {
    int64_t best = place;
    for (int64_t i = place + 1; i < std::ssize(experts); ++i) {
      if (scores[experts[i]] > scores[experts[best]]) best = i;
    }
    std::swap(experts[place], experts[best]);
  }
}

struct Routing {
  explicit Routing(StepContext&) {}

  // For each row, with the best expert first.
  Matrix<int64_t> best;
  Rows weights;
  Matrix<int64_t> pairs;
  // For each pair of a row and one of its experts, with each expert's pairs together.
  std::vector<int64_t> rows, experts, each_pair;
  Rows scores;
  std::vector<int64_t> next_pair;
};

class MoeBlock final : public Block {
 public:
  explicit MoeBlock(Fields& fields)
      : stacks_(fields),
        router_weight_(fields.required<FloatArray>("router_weight")),
        router_bias_(fields.optional<FloatArray>("router_bias")),
        experts_(stacks_.down_proj.stacked),
        top_k_(fields.required<int64_t>("top_k")),
        renormalizes_(fields.required<bool>("renormalizes")) {}

  void check(const Model& model) const override {
    require(is_count(experts_) && 0 < top_k_ && top_k_ <= experts_,
            "the router chooses an impossible number of experts");
    require(std::ssize(router_weight_) == experts_ * model.hidden_size(), "the router's weight has the wrong size");
    require(!router_bias_ || std::ssize(*router_bias_) == experts_, "the router's bias has the wrong size");
    stacks_.check(model, experts_);
  }

  void run(StepContext& step) const override {
    Routing& routing = step.scratch<Routing>();
    score(step.kernel_set, step.normed, routing.scores);
    choose(step.kernel_set, routing);
    sort_by_expert(routing);
    step.project_by_expert(stacks_.up_proj, step.normed, routing.rows, routing.experts, step.wide);
    stacks_.activate(step);
    step.project_by_expert({&stacks_.down_proj, 1}, step.inner, routing.each_pair, routing.experts, step.wide);

    const int64_t width = step.wide.width();
    step.update.resize(step.normed.count(), width);
    for_each_row(step.kernel_set, step.update, [&](int64_t row) {
      float* sum = step.update[row];
      std::fill_n(sum, width, 0.0f);
      for (int64_t place = 0; place < top_k_; ++place) {
        const float weight = routing.weights[row][place], *output = step.wide[routing.pairs[row][place]];
        for (int64_t i = 0; i < width; ++i) sum[i] += weight * output[i];
      }
    });
  }

 private:
  void score(const KernelSet& kernel_set, const Rows& x, Rows& scores) const {
    scores.resize(x.count(), experts_);
    kernel_set.run(x.count() * experts_, row_batch(x.width()), [&](int64_t task) {
      const int64_t row = task / experts_, expert = task % experts_;
      const float *own = router_weight_.data() + expert * x.width(), *input = x[row];
      scores[row][expert] = sum_of(x.width(), [&](int64_t i) { return own[i] * input[i]; });
      if (router_bias_) scores[row][expert] += (*router_bias_)[expert];
    });
  }

  void choose(const KernelSet& kernel_set, Routing& routing) const {
    const int64_t rows = routing.scores.count();
    routing.best.resize(rows, experts_);
    routing.weights.resize(rows, top_k_);
    kernel_set.run(rows, 16, [&](int64_t row) {
      const float* scores = routing.scores[row];
      const std::span order(routing.best[row], experts_);
      std::iota(order.begin(), order.end(), 0);
      select_best(order, scores, top_k_);
      const auto odds = [&](int64_t place) { return std::exp(double{scores[order[place]] - scores[order[0]]}); };
      double total = 0;
      for (int64_t place = 0; place < (renormalizes_ ? top_k_ : experts_); ++place) total += odds(place);
      for (int64_t place = 0; place < top_k_; ++place) routing.weights[row][place] = odds(place) / total;
    });
  }

  // A counting sort, so that each expert's rows share one pass over its weights.
  void sort_by_expert(Routing& routing) const {
    const int64_t rows = routing.best.count();
    std::vector<int64_t>& next_pair = routing.next_pair;
    next_pair.assign(experts_, 0);
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t place = 0; place < top_k_; ++place) ++next_pair[routing.best[row][place]];
    }
    std::exclusive_scan(next_pair.begin(), next_pair.end(), next_pair.begin(), int64_t{0});
    routing.pairs.resize(rows, top_k_);
    for (auto* each : {&routing.rows, &routing.experts, &routing.each_pair}) each->resize(rows * top_k_);
    std::iota(routing.each_pair.begin(), routing.each_pair.end(), 0);
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t place = 0; place < top_k_; ++place) {
        const int64_t expert = routing.best[row][place], pair = next_pair[expert]++;
        routing.rows[pair] = row;
        routing.experts[pair] = expert;
        routing.pairs[row][place] = pair;
      }
    }
  }

  FeedForward stacks_;
  FloatArray router_weight_;  // a row for each expert
  std::optional<FloatArray> router_bias_;
  int64_t experts_;
  int64_t top_k_;
  bool renormalizes_;  // then the chosen experts' weights add up to 1
};

[[maybe_unused]] const bool kIsRegistered = register_block<MoeBlock>("moe");

}  // namespace
}  // namespace anyshard
