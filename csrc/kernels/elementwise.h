// The exponential, and the activation functions that are built on it.
#pragma once

#include "vectors.h"

namespace anyshard {
namespace {

// e^x = 2^n * e^r, with r within half of ln 2. Below -87 it is 0, above 88 it stops growing, and NaN stays.
ANYSHARD_INLINE inline Floats exponential(Floats x) {
  const Floats n = round_within(x * 1.44269504f, splat(-126), splat(127));
  const Floats r = ((x > 88.0f ? splat(88.0f) : x) - n * 0.693359375f) + n * 2.12194440e-4f;
  Floats sum = splat(1.0f / 5040);
  const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  for (const float term : terms) sum = multiply_add(sum, r, splat(term));
  return x < -87.0f ? Floats{} : sum * (Floats)((to_ints(n) + 127) << 23);
}

void activate(ActivationFunction function, float* x, const float* factors, int64_t count) {
  // Both are v * sigmoid(t), for some t.
  const auto apply = [&](Floats v) ANYSHARD_INLINE {
    const Floats minus_t = function == ActivationFunction::kSilu ? -v : -1.59576912f * (v + 0.044715f * v * v * v);
    return v / (1.0f + exponential(minus_t));
  };
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    store(x + i, apply(load<Floats>(x + i)) * (factors ? load<Floats>(factors + i) : splat(1)));
  }
  for (; i < count; ++i) x[i] = apply(splat(x[i]))[0] * (factors ? factors[i] : 1);
}

}  // namespace
}  // namespace anyshard
