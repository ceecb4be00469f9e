// The Hadamard transform of a block or of a wide group, which spreads an outlier over all its columns. Its matrix H has
// entries of 1 and -1, and H * H is their number times the identity. Every CPU adds in the same order, and so gets the
// same bits.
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
  return multiply_add(v, Floats{(Lane & Stride ? -1.0f : 1.0f)...}, Floats{v[Lane ^ Stride]...});
}

constexpr int kBlockVectors = kBlock / kLanes;

// Transforms each of some blocks. A stage waits for the one before, so it runs for all of them.
template <int Blocks>
ANYSHARD_INLINE inline void rotate_along(Floats (*values)[kBlockVectors]) {
  unroll<__builtin_ctz(kLanes)>([&](auto stage) ANYSHARD_INLINE {
    unroll<Blocks>([&](auto i) ANYSHARD_INLINE {
      for (Floats& v : values[i]) v = butterfly<1 << stage>(v, std::make_integer_sequence<int, kLanes>{});
    });
  });
  unroll<Blocks>([&](auto i) ANYSHARD_INLINE { rotate_across(values[i]); });
}

// The last stages for a wide group, whose blocks have each been transformed. A block is `vectors` long.
template <int Blocks>
ANYSHARD_INLINE inline void rotate_blocks(float* group, int vectors) {
  for (int v = 0; v < vectors; ++v) {
    Floats values[Blocks];
    for (int i = 0; i < Blocks; ++i) values[i] = load<Floats>(group + (i * vectors + v) * kLanes);
    rotate_across(values);
    for (int i = 0; i < Blocks; ++i) store(group + (i * vectors + v) * kLanes, values[i]);
  }
}

ANYSHARD_INLINE inline void rotate_blocks(float* group, int64_t blocks, int vectors) {
  if (blocks == kWideBlocks) rotate_blocks<kWideBlocks>(group, vectors);
  if (blocks == kWideBlocks / 2) rotate_blocks<kWideBlocks / 2>(group, vectors);
}

}  // namespace
}  // namespace anyshard
