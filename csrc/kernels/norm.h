// What a step does to each row of the residual stream.
#pragma once

#include "vectors.h"

namespace anyshard {
namespace {

// Of term(values), in an order that is the same on every CPU.
template <class Term>
ANYSHARD_INLINE inline float sum_of(const float* x, int64_t count, const Term& term) {
  constexpr int kColumns = 32, kVectors = OrderedSum::kVectors;  // two sums, so that an addition need not wait
  OrderedSum first, second;
  int64_t at = 0;
  for (; at + kColumns <= count; at += kColumns) {
    for (int v = 0; v < kVectors; ++v) {
      first.add(v, term(load<Floats>(x + at + v * kLanes)));
      second.add(v, term(load<Floats>(x + at + (kVectors + v) * kLanes)));
    }
  }
  for (int v = 0; v < kVectors; ++v) first.add(v, second.sums[v]);
  float total = first.result();
  for (; at < count; ++at) total += term(x[at]);
  return total;
}

void normalize(const Norm& norm, const float* x, float* out) {
  const auto [weight, bias, epsilon, offset, subtracts_mean] = norm;
  const int64_t count = weight.size();
  const float width = static_cast<float>(count);
  const float mean = subtracts_mean ? sum_of(x, count, [](auto v) { return v; }) / width : 0;
  const float variance = sum_of(x, count, [mean](auto v) { return (v - mean) * (v - mean); }) / width;
  const float inverse = 1 / __builtin_sqrtf(variance + epsilon);
  for (int64_t i = 0; i < count; ++i) out[i] = (x[i] - mean) * inverse * (offset + weight[i]);
  for (int64_t i = 0; bias && i < count; ++i) out[i] += bias[i];
}

void add_scaled(const float* __restrict x, float scale, float* __restrict sums, int64_t count) {
  for (int64_t i = 0; i < count; ++i) sums[i] += scale * x[i];
}

}  // namespace
}  // namespace anyshard
