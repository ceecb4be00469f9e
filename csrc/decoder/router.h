// Chooses each token's experts in a mixture.
#pragma once

#include "model.h"
#include "rows.h"

namespace anyshard {

// Pairs of a row and one of its experts, with each expert's together.
struct Routes {
  std::vector<int64_t> rows, experts;
  std::vector<float> weights;
  std::vector<int64_t> pairs_of_rows;  // [row][top_k], with the best expert first
};

Routes route(const KernelSet& kernel_set, const Router& router, const Rows& x);

}  // namespace anyshard
