// Chooses a token from its logits, with the same result on any CPU.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/kernels.h"

namespace anyshard {

// The filters apply in this order, as in transformers.
struct Sampling {
  float temperature;  // 0 takes the likeliest token
  int64_t top_k;      // 0 for no limit
  float top_p;
  float min_p;
};

// `draw` is a random number in [0, 1). Returns -1 if a logit is NaN, or if the largest is infinite.
int64_t sample(const Kernels& kernels, std::span<const float> logits, const Sampling& sampling, double draw);

// The logarithm of each token's probability under the softmax of the logits.
std::vector<float> log_probabilities(const Kernels& kernels, std::span<const float> logits,
                                     std::span<const int64_t> tokens);

}  // namespace anyshard
