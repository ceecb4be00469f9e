// Attention for one new token, in floats.
#pragma once

#include "elementwise.h"

namespace anyshard {
namespace {

// Leaves e^(score - largest) for each token, and returns their sum.
inline float weigh_tokens(const Attention& a) {
  const int64_t vectors = a.head_dim / kLanes * kLanes;
  float largest = -__builtin_inff();
  for (int64_t token = 0; token < a.tokens; ++token) {
    const float* key = a.keys + token * a.key_stride;
    Floats products{};
    for (int64_t i = 0; i < vectors; i += kLanes) {
      prefetch(key + i, kPrefetchBytes);
      products = multiply_add(load<Floats>(a.query + i), load<Floats>(key + i), products);
    }
    float score = lane_sum(products);
    for (int64_t i = vectors; i < a.head_dim; ++i) score += a.query[i] * key[i];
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
  constexpr int kMaxVectors = 8;
  int64_t done = 0;
  while (const int64_t count = least(kMaxVectors, (a.head_dim - done) / kLanes)) {
    specialize<kMaxVectors>(count, [&](auto vectors) {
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
  for (; done < a.head_dim; ++done) {
    float sum = 0;
    for (int64_t token = 0; token < a.tokens; ++token) sum += a.scores[token] * a.values[token * a.value_stride + done];
    a.out[done] = sum * inverse;
  }
}

}  // namespace
}  // namespace anyshard
