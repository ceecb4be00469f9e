// The float work of decoding one token that is worth vectorizing: attention and activations.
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

ANYSHARD_INLINE inline float lane_sum(Floats v) {
  using Four = float __attribute__((vector_size(16)));
  Four parts[kLanes / 4];
  store(parts, v);
  for (int i = 1; i < kLanes / 4; ++i) parts[0] += parts[i];
  return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

void activate(float* x, const float* gated, int64_t count, bool is_silu) {
  const auto apply = [&](Floats v) ANYSHARD_INLINE {
    return v / (1.0f + exponential(is_silu ? -v : -1.59576912f * (v + 0.044715f * v * v * v)));
  };
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    store(x + i, apply(load<Floats>(x + i)) * (gated ? load<Floats>(gated + i) : splat(1)));
  }
  for (; i < count; ++i) x[i] = apply(splat(x[i]))[0] * (gated ? gated[i] : 1);
}

// Leaves e^(score - largest) for each token, and returns their sum.
inline float weigh_tokens(const Attention& a) {
  const int64_t vectors = a.width / kLanes * kLanes;
  float largest = -__builtin_inff();
  for (int64_t token = 0; token < a.tokens; ++token) {
    const float* key = a.keys + token * a.key_stride;
    Floats products{};
    for (int64_t i = 0; i < vectors; i += kLanes) {
      prefetch(key + i, kPrefetchBytes);
      products = multiply_add(load<Floats>(a.query + i), load<Floats>(key + i), products);
    }
    float score = lane_sum(products);
    for (int64_t i = vectors; i < a.width; ++i) score += a.query[i] * key[i];
    score *= a.scaling;
    if (a.softcap != 0) score = a.softcap * __builtin_tanhf(score / a.softcap);
    if (a.added) score += a.added[token];
    if (a.allowed && !a.allowed[token]) score = -__builtin_inff();
    largest = score > largest ? score : largest;
    a.scores[token] = score;
  }
  for (int64_t token = a.tokens; token % kLanes; ++token) a.scores[token] = -__builtin_inff();
  const float shift = largest == -__builtin_inff() ? 0 : largest;
  Floats total{};
  for (int64_t token = 0; token < a.tokens; token += kLanes) {
    const Floats weights = exponential(load<Floats>(a.scores + token) - shift);
    store(a.scores + token, weights);
    total += weights;
  }
  return lane_sum(total);
}

void attend(const Attention& a) {
  const float total = weigh_tokens(a), inverse = total == 0 ? 0 : 1 / total;  // all masked gives 0, as in torch
  constexpr int kMostVectors = 8;
  int64_t done = 0;
  while (const int64_t count = least(kMostVectors, (a.width - done) / kLanes)) {
    specialize<kMostVectors>(count, [&](auto vectors) {
      Floats sums[vectors] = {};
      for (int64_t token = 0; token < a.tokens; ++token) {
        const float* value = a.values + token * a.value_stride + done;
        unroll<vectors>([&](auto v) ANYSHARD_INLINE {
          prefetch(value + v * kLanes, kPrefetchBytes);
          sums[v] = multiply_add(load<Floats>(value + v * kLanes), splat(a.scores[token]), sums[v]);
        });
      }
      for (int v = 0; v < vectors; ++v) store(a.out + done + v * kLanes, sums[v] * inverse);
    });
    done += count * kLanes;
  }
  for (; done < a.width; ++done) {
    float sum = 0;
    for (int64_t token = 0; token < a.tokens; ++token) sum += a.scores[token] * a.values[token * a.value_stride + done];
    a.out[done] = sum * inverse;
  }
}

}  // namespace
}  // namespace anyshard
