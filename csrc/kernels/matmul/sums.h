// The integer sums of a register tile, and the instructions that add to them.
#pragma once

#include "kernels/vectors.h"

namespace anyshard {
namespace {

constexpr bool kHasShortSums = kSumLimit < INT32_MAX;

template <int Rows, int Vectors, class Body>
ANYSHARD_INLINE inline void for_each_sum(const Body& body) {
  ANYSHARD_UNROLL
  for (int r = 0; r < Rows; ++r) {
    ANYSHARD_UNROLL
    for (int v = 0; v < Vectors; ++v) body(r, v);
  }
}

// A vector for each row and each few channels. `x` has a block for each row.
template <int Rows, int Vectors>
struct RowSums {
  Ints at[Rows][Vectors] = {};

  template <class Weights>
  ANYSHARD_INLINE void start(const Weights&, int64_t, const ActivationBlock* x) {
    for_each_sum<Rows, Vectors>([&](int r, int v) ANYSHARD_INLINE { at[r][v] = Ints{} + x[r].starts.plain; });
  }

  template <int First, int Count, int Part, class Weights>
  ANYSHARD_INLINE void add_quads(Weights& weights, int64_t block, const ActivationBlock* x) {
    Words levels[Vectors];
    ANYSHARD_UNROLL
    for (int v = 0; v < Vectors; ++v) levels[v] = weights.template quad<First, Part>(block, v);
    ANYSHARD_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Ints quad = Ints{} + load<int32_t>(x[r].codes + 4 * First);
      ANYSHARD_UNROLL
      for (int v = 0; v < Vectors; ++v) at[r][v] = dot(at[r][v], levels[v], quad);
    }
    if constexpr (Count > 1) add_quads<First + 1, Count - 1, Part>(weights, block, x);
  }

  ANYSHARD_INLINE void add_widened(const RowSums& sums, int factor) {
    for_each_sum<Rows, Vectors>([&](int r, int v) ANYSHARD_INLINE { at[r][v] += widen(sums.at[r][v]) * factor; });
  }

  ANYSHARD_INLINE Ints of(int r, int v) const { return at[r][v]; }
};

#if defined(ANYSHARD_MATRIX_DOT)

// Turns two quads of 4 channels into 8 columns of the first two channels, and 8 of the others.
inline void arrange_quads(Words& first, Words& second) {
  const Words a = first, b = second;
  first = Words{a[0], b[0], a[1], b[1]}, second = Words{a[2], b[2], a[3], b[3]};
}

// A vector for two channels by two rows. An odd last row is taken twice.
template <int Rows, int Vectors>
struct ChunkSums {
  static constexpr int kPairs = (Rows + 1) / 2;
  Ints at[kPairs][2 * Vectors] = {};

  static constexpr int second_row(int pair) { return least(2 * pair + 1, Rows - 1); }

  template <class Weights>
  ANYSHARD_INLINE void start(const Weights&, int64_t, const ActivationBlock* x) {
    for_each_sum<kPairs, 2 * Vectors>([&](int pair, int i) ANYSHARD_INLINE {
      const int32_t first = x[2 * pair].starts.plain, second = x[second_row(pair)].starts.plain;
      at[pair][i] = Ints{first, second, first, second};
    });
  }

  template <int First, int Count, int Part, class Weights>
  ANYSHARD_INLINE void add_quads(Weights& weights, int64_t block, const ActivationBlock* x) {
    for_each_sum<2 * Vectors, kPairs>([&](int i, int pair) ANYSHARD_INLINE {
      const Words levels = i % 2 ? weights.template quad<First + 1, Part>(block, i / 2)
                                 : weights.template quad<First, Part>(block, i / 2);
      at[pair][i] =
          dot_matrix(at[pair][i], levels, x[2 * pair].codes + 4 * First, x[second_row(pair)].codes + 4 * First);
    });
    if constexpr (Count > 2) add_quads<First + 2, Count - 2, Part>(weights, block, x);
  }

  ANYSHARD_INLINE void add_widened(const ChunkSums& sums, int factor) {
    for_each_sum<kPairs, 2 * Vectors>([&](int pair, int i)
                                          ANYSHARD_INLINE { at[pair][i] += sums.at[pair][i] * factor; });
  }

  ANYSHARD_INLINE Ints of(int r, int v) const {
    const Ints a = at[r / 2][2 * v], b = at[r / 2][2 * v + 1];
    return r % 2 ? Ints{a[1], a[3], b[1], b[3]} : Ints{a[0], a[2], b[0], b[2]};
  }
};

#else

inline void arrange_quads(Words&, Words&) {}

template <int Rows, int Vectors>
using ChunkSums = RowSums<Rows, Vectors>;

#endif

}  // namespace
}  // namespace anyshard
