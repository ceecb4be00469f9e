#include "router.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "sums.h"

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

Rows scores_of(const KernelSet& kernel_set, const Router& router, const Rows& x) {
  Rows scores;
  scores.resize(x.count(), router.experts);
  kernel_set.run(x.count() * router.experts, row_batch(x.width()), [&](int64_t task) {
    const int64_t row = task / router.experts, expert = task % router.experts;
    const float *own = router.weight.data() + expert * x.width(), *input = x[row];
    scores[row][expert] = sum_of(x.width(), [&](int64_t i) { return own[i] * input[i]; });
    if (router.bias) scores[row][expert] += router.bias[expert];
  });
  return scores;
}

}  // namespace

Routes route(const KernelSet& kernel_set, const Router& router, const Rows& x) {
  const Rows scores = scores_of(kernel_set, router, x);
  Matrix<int64_t> best;
  best.resize(x.count(), router.experts);
  Rows weights;
  weights.resize(x.count(), router.top_k);
  kernel_set.run(x.count(), 16, [&](int64_t row) {
    const std::span order(best[row], router.experts);
    std::iota(order.begin(), order.end(), 0);
    select_best(order, scores[row], router.top_k);
    const auto odds = [&](int64_t place) {
      return std::exp(double{scores[row][order[place]] - scores[row][order[0]]});
    };
    double total = 0;
    for (int64_t place = 0; place < (router.renormalizes ? router.top_k : router.experts); ++place)
      total += odds(place);
    for (int64_t place = 0; place < router.top_k; ++place) weights[row][place] = odds(place) / total;
  });

  // A counting sort by expert.
  std::vector<int64_t> next_pair(router.experts);
  for (int64_t row = 0; row < x.count(); ++row) {
    for (int64_t place = 0; place < router.top_k; ++place) ++next_pair[best[row][place]];
  }
  std::exclusive_scan(next_pair.begin(), next_pair.end(), next_pair.begin(), int64_t{0});
  Routes routes;
  routes.rows.resize(x.count() * router.top_k);
  routes.experts.resize(routes.rows.size());
  routes.weights.resize(routes.rows.size());
  for (int64_t row = 0; row < x.count(); ++row) {
    for (int64_t place = 0; place < router.top_k; ++place) {
      const int64_t expert = best[row][place], pair = next_pair[expert]++;
      routes.rows[pair] = row;
      routes.experts[pair] = expert;
      routes.weights[pair] = weights[row][place];
      routes.pairs_of_rows.push_back(pair);
    }
  }
  return routes;
}

}  // namespace anyshard
