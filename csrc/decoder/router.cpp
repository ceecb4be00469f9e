#include "router.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "sums.h"

namespace anyshard {
namespace {

struct Choice {
  int64_t row, expert;
  float weight;
};

// Moves the experts with the highest scores to the front. The standard sorts are undefined if a score is NaN.
void select_best(std::vector<int64_t>& experts, const std::vector<float>& scores, int64_t count) {
  for (int64_t place = 0; place < count; ++place) {
    int64_t best = place;
    for (int64_t i = place + 1; i < std::ssize(experts); ++i) {
      if (scores[experts[i]] > scores[experts[best]]) best = i;
    }
    std::swap(experts[place], experts[best]);
  }
}

}  // namespace

Routes Router::route(const float* x, int64_t rows) const {
  const int64_t width = std::ssize(weight) / experts;
  std::vector<float> scores(experts);
  std::vector<int64_t> order(experts);
  std::vector<Choice> choices;
  for (int64_t row = 0; row < rows; ++row, x += width) {
    for (int64_t expert = 0; expert < experts; ++expert) {
      const float* own = weight.data() + expert * width;
      scores[expert] = sum_of(width, [&](int64_t i) { return own[i] * x[i]; });
    }
    std::iota(order.begin(), order.end(), 0);
    select_best(order, scores, top_k);
    const auto odds = [&](int64_t place) { return std::exp(scores[order[place]] - scores[order[0]]); };
    const float total = sum_of(renormalizes ? top_k : experts, odds);
    for (int64_t place = 0; place < top_k; ++place) choices.push_back({row, order[place], odds(place) / total});
  }
  std::ranges::stable_sort(choices, {}, &Choice::expert);
  Routes routes;
  for (const Choice& choice : choices) {
    routes.rows.push_back(choice.row);
    routes.experts.push_back(choice.expert);
    routes.weights.push_back(choice.weight);
  }
  return routes;
}

}  // namespace anyshard
