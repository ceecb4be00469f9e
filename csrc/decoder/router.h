// Chooses each token's experts in a mixture.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace anyshard {

// Pairs of a row and one of its experts, with each expert's together.
struct Routes {
  std::vector<int64_t> rows, experts;
  std::vector<float> weights;
};

// Takes the experts with the highest scores, and weighs them by the softmax of the scores.
struct Router {
  std::span<const float> weight;  // a row for each expert
  int64_t experts;
  int64_t top_k;
  bool renormalizes;  // then the chosen experts' weights add up to 1

  Routes route(const float* x, int64_t rows) const;
};

}  // namespace anyshard
