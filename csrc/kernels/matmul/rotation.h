// The Hadamard transform of a block, which spreads an outlier over all 32 columns. Its matrix H has entries of 1
// and -1, and H * H is 32 times the identity. Every CPU adds in the same order, and so gets the same bits.
#pragma once

#include <utility>

#include "kernels/vectors.h"

namespace anyshard {
namespace {

// Transforms each lane on its own, across the vectors.
template <int Count>
ANYSHARD_INLINE inline void rotate_across(Floats (&values)[Count]) {
  for (int stride = 1; stride < Count; stride *= 2) {
    for (int i = 0; i < Count; ++i) {
      if (i & stride) continue;
      const Floats a = values[i], b = values[i + stride];
      values[i] = a + b;
      values[i + stride] = a - b;
    }
  }
}

// One stage within a vector: lanes that are `Stride` apart become their sum and their difference.
template <int Stride, int... Lane>
ANYSHARD_INLINE inline Floats butterfly(Floats v, std::integer_sequence<int, Lane...>) {
  const Words signs = {(Lane & Stride ? 0x80000000u : 0u)...};
  const Floats partners = {v[Lane ^ Stride]...};
  return partners + (Floats)((Words)v ^ signs);
}

constexpr int kBlockVectors = kBlock / kLanes;

// Transforms 32 consecutive values.
ANYSHARD_INLINE inline void rotate_along(Floats (&values)[kBlockVectors]) {
  unroll<__builtin_ctz(kLanes)>([&](auto stage) ANYSHARD_INLINE {
    for (Floats& v : values) v = butterfly<1 << stage>(v, std::make_integer_sequence<int, kLanes>{});
  });
  rotate_across(values);
}

}  // namespace
}  // namespace anyshard
