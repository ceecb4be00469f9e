// What a step does to each row of the residual stream.
#pragma once

#include "sum_of.h"
#include "vectors.h"

namespace anyshard {
namespace {

void normalize(const Norm& norm, const float* x, float* out) {
  const auto [weight, bias, epsilon, offset, subtracts_mean] = norm;
  const int64_t count = weight.size();
  const float width = static_cast<float>(count);
  const float mean = subtracts_mean ? sum_of(count, [x](int64_t i) { return x[i]; }) / width : 0;
  const float variance = sum_of(count, [x, mean](int64_t i) { return (x[i] - mean) * (x[i] - mean); }) / width;
  const float inverse = 1 / __builtin_sqrtf(variance + epsilon);
  for (int64_t i = 0; i < count; ++i) out[i] = (x[i] - mean) * inverse * (offset + weight[i]);
  for (int64_t i = 0; bias && i < count; ++i) out[i] += bias[i];
}

void add_scaled(const float* __restrict x, float scale, float* __restrict sums, int64_t count) {
  for (int64_t i = 0; i < count; ++i) sums[i] += scale * x[i];
}

}  // namespace
}  // namespace anyshard
