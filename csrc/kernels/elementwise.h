// Exponentials, and the functions that are built on them. A value's result does not depend on its place in an array.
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

// 2^x for x <= 0, to 3 parts in a million, which is finer than attention's codes. Below -30 it is 0, and NaN stays.
ANYSHARD_INLINE inline Floats power_of_two(Floats x) {
  constexpr float kToExponent = kNoFraction + 127;  // leaves the biased exponent in the low bits
  const Floats shifted = x + kToExponent, r = x - (shifted - kToExponent);
  Floats sum = splat(0.00958285343f);
  const float terms[] = {0.0559064285f, 0.240240986f, 0.693124193f, 1.0f};
  for (const float term : terms) sum = multiply_add(sum, r, splat(term));
  return x < -30.0f ? Floats{} : sum * (Floats)((Words)shifted << 23);
}

// cap * tanh(x / cap)
ANYSHARD_INLINE inline Floats soft_capped(Floats x, float cap) {
  return cap - 2 * cap / (exponential(x * (2 / cap)) + 1.0f);
}

// Calls body(at, lanes) for each vector of an array. Only the last may have fewer than all lanes.
template <class Body>
ANYSHARD_INLINE inline void for_each_vector(int64_t count, const Body& body) {
  int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) body(at, Constant<kLanes>{});
  if (at < count) body(at, static_cast<int>(count - at));
}

ANYSHARD_INLINE inline Floats load_lanes(const float* from, int lanes) {
  Floats v{};
  __builtin_memcpy(&v, from, lanes * sizeof(float));
  return v;
}

ANYSHARD_INLINE inline void store_lanes(float* to, Floats v, int lanes) {
  __builtin_memcpy(to, &v, lanes * sizeof(float));
}

void activate(const Activation& f, const float* x, const float* factors, float* out, int64_t count) {
  for_each_vector(count, [&](int64_t at, auto lanes) ANYSHARD_INLINE {
    Floats v = load_lanes(x + at, lanes), factor = factors ? load_lanes(factors + at, lanes) : splat(1);
    if (f.function == ActivationFunction::kClampedSwiglu) {
      v = v > f.limit ? splat(f.limit) : v;
      factor = (factor > f.limit ? splat(f.limit) : factor < -f.limit ? splat(-f.limit) : factor) + 1.0f;
    }
    // Each is v * sigmoid(t), for some t.
    const bool is_gelu = f.function == ActivationFunction::kGeluTanh;
    const Floats t = is_gelu ? 1.59576912f * (v + 0.044715f * v * v * v) : v * f.slope;
    store_lanes(out + at, v / (1.0f + exponential(-t)) * factor, lanes);
  });
}

void soft_cap(float* x, int64_t count, float cap) {
  for_each_vector(count, [&](int64_t at, auto lanes) ANYSHARD_INLINE {
    store_lanes(x + at, soft_capped(load_lanes(x + at, lanes), cap), lanes);
  });
}

void exponentiate(const float* x, float shift, float factor, float* out, int64_t count) {
  for_each_vector(count, [&](int64_t at, auto lanes) ANYSHARD_INLINE {
    store_lanes(out + at, exponential((load_lanes(x + at, lanes) - shift) * factor), lanes);
  });
}

int64_t find_largest(const float* x, int64_t count) {
  constexpr int64_t kStretch = 256;
  float largest = -kInfinity;
  int64_t best_stretch = 0;
  Ints has_nan{};
  for (int64_t first = 0; first < count; first += kStretch) {
    Floats own = splat(-kInfinity);
    for_each_vector(least(kStretch, count - first), [&](int64_t at, auto lanes) ANYSHARD_INLINE {
      Floats v = splat(-kInfinity);
      __builtin_memcpy(&v, x + first + at, lanes * sizeof(float));
      own = v > own ? v : own;
      has_nan |= v != v;
    });
    if (const float found = lane_max(own); found > largest) largest = found, best_stretch = first;
  }
  if (lane_sum(to_floats(has_nan)) != 0 || !__builtin_isfinite(largest)) return -1;
  const int64_t last = least(count, best_stretch + kStretch) - 1;
  while (best_stretch < last && x[best_stretch] != largest) ++best_stretch;
  return best_stretch;
}

}  // namespace
}  // namespace anyshard
