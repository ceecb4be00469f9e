// Multiplies by a weight of 16-bit floats, and leaves the result in float32.
#pragma once

#include "vectors.h"

namespace anyshard {
namespace {

template <bool IsBfloat16>
ANYSHARD_INLINE inline Floats widened(const uint16_t* from) {
  if constexpr (IsBfloat16) return (Floats)(widen_shorts(from) << 16);
  return load_halves(from);
}

template <bool IsBfloat16>
float wide_dot(const float* x, const uint16_t* weights, int64_t k) {
  constexpr int kSums = 4;  // so that an addition need not wait for the one before
  Floats sums[kSums] = {};
  const auto add = [&](Floats& sum, const float* values, const uint16_t* halves)
                       ANYSHARD_INLINE { sum = multiply_add(load<Floats>(values), widened<IsBfloat16>(halves), sum); };
  int64_t i = 0;
  for (; i + kSums * kLanes <= k; i += kSums * kLanes) {
    prefetch(weights + i, 4096);
    unroll<kSums>([&](auto s) ANYSHARD_INLINE { add(sums[s], x + i + s * kLanes, weights + i + s * kLanes); });
  }
  for (; i + kLanes <= k; i += kLanes) add(sums[0], x + i, weights + i);
  if (i < k) {
    float last_values[kLanes] = {};
    uint16_t last_halves[kLanes] = {};
    __builtin_memcpy(last_values, x + i, (k - i) * sizeof(float));
    __builtin_memcpy(last_halves, weights + i, (k - i) * sizeof(uint16_t));
    add(sums[0], last_values, last_halves);
  }
  return lane_sum(sums[0] + sums[1] + sums[2] + sums[3]);
}

void multiply_wide(const WideProduct& p, int64_t channel) {
  const auto dot_of = p.is_bfloat16 ? wide_dot<true> : wide_dot<false>;
  for (int64_t row = 0; row < p.m; ++row) {
    p.out[row * p.n + channel] = dot_of(p.x + row * p.k, p.weight + channel * p.k, p.k);
  }
}

}  // namespace
}  // namespace anyshard
