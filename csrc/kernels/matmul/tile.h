// A register tile of the integer matrix product. For each row and channel, over the spans in order:
//
//   total += weight scale * (activation scale * dot(levels, activation codes) + zero * offset)
//
// The dot products are exact and the order is the same in every tile. So a row's result depends neither on the rows
// beside it nor on the instruction set.
#pragma once

#include "packed.h"
#include "sums.h"

namespace anyshard {
namespace {

// Reads a chunk as `Packed` reads the stored weight.
template <Form F, int Vectors>
struct Unpacked {
  const Chunk& chunk;

  ANYSHARD_INLINE void start_wide_group(int64_t) const {}
  ANYSHARD_INLINE void fetch_ahead(int64_t) const {}

  template <int Quad, int Part>
  ANYSHARD_INLINE Words quad(int64_t block, int v) const {
    return chunk.levels[((block * parts_of(F) + Part) * kQuads + Quad) * Vectors + v];
  }

  ANYSHARD_INLINE const Scales& scales(int64_t block, int64_t, int half, int v) const {
    return chunk.scales[(block * spans_in_block(F) + half) * Vectors + v];
  }
};

// `x` is [block][row], and `totals` is [row][`Stride`].
template <Form F, int Rows, int Vectors, int Stride, class Sums>
struct Tile {
  // Adds the block, or the wide group, that starts at `block`. None reaches past `end`.
  template <class Weights>
  ANYSHARD_INLINE static void add(Weights& weights, int64_t block, int64_t end, int64_t group, const ActivationBlock* x,
                                  Floats* __restrict totals) {
    if constexpr (is_wide(F)) {
      Sums dots;
      dot_wide_group(weights, block, least(block + kWideBlocks, end), x, dots);
      add_scaled<0>(weights, block, group, x + block * Rows, dots, totals);
    } else {
      weights.fetch_ahead(block);
      unroll<spans_in_block(F)>([&](auto half) ANYSHARD_INLINE {
        Sums dots;
        dot_block<half>(weights, block, x + block * Rows, dots);
        add_scaled<half>(weights, block, group, x + block * Rows, dots, totals);
      });
    }
  }

 private:
  // Adds a block, or one half of it. A short sum is widened before it can overflow.
  template <int Half, class Weights>
  ANYSHARD_INLINE static void dot_block(Weights& weights, int64_t block, const ActivationBlock* x, Sums& dots) {
    constexpr int quads = kQuads / spans_in_block(F);
    constexpr int run = least(quads, kSumLimit / (2 * 127 << part_bits(F)));
    // With few sums, each instruction would wait for the last. So then each block has sums of its own.
    if constexpr (!kHasShortSums && parts_of(F) == 1 && Rows * Vectors >= 8) {
      dots.template add_quads<Half * quads, quads, 0>(weights, block, x);
    } else {
      unroll<parts_of(F) * quads / run>([&](auto pass) ANYSHARD_INLINE {
        constexpr int part = pass * run / quads;
        Sums sums;
        sums.template add_quads<Half * quads + pass * run % quads, run, part>(weights, block, x);
        dots.add_widened(sums, 1 << part * part_bits(F));
      });
    }
  }

  template <class Weights>
  ANYSHARD_INLINE static void dot_wide_group(Weights& weights, int64_t begin, int64_t end, const ActivationBlock* x,
                                             Sums& dots) {
    weights.start_wide_group(end - 1);
    if constexpr (kHasShortSums && is_bounded(F)) {
      // These sums wrap around on their way, and end within range.
      const auto add_run = [&](int64_t first) ANYSHARD_INLINE {
        Sums sums;
        sums.start(weights, first, x + first * Rows);
        for (int64_t block = first; block < first + kBoundedBlocks; ++block) {
          weights.fetch_ahead(block);
          sums.template add_quads<0, kQuads, 0>(weights, block, x + block * Rows);
        }
        dots.add_widened(sums, 1);
      };
      if constexpr (Rows == kWideTileRows) {  // a twentieth faster, and worth the longer code
        add_run(begin);
        if (begin + kBoundedBlocks < end) add_run(begin + kBoundedBlocks);
      } else {
        for (int64_t first = begin; first < end; first += kBoundedBlocks) add_run(first);
      }
    } else {
      dots.start(weights, begin, x + begin * Rows);
      ANYSHARD_LOOP
      for (int64_t block = begin; block < end; ++block) {
        weights.fetch_ahead(block);
        dot_block<0>(weights, block, x + block * Rows, dots);
      }
    }
  }

  template <int Half, class Weights>
  ANYSHARD_INLINE static void add_scaled(const Weights& weights, int64_t block, int64_t group, const ActivationBlock* x,
                                         const Sums& dots, Floats* __restrict totals) {
    ANYSHARD_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Scales& scales = weights.scales(block, group, Half, v);
      ANYSHARD_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Floats dot = to_floats(dots.of(r, v)), step = splat(x[r].scale);
        Floats& total = totals[r * Stride + v];
        if constexpr (is_wide(F)) {
          total = multiply_add(dot * step, scales.scale, total);
        } else if constexpr (F.grid == Grid::kMinimums) {
          total = multiply_add(dot * step, scales.scale, multiply_add(splat(x[r].offsets[Half]), scales.second, total));
        } else {
          const Floats offset = splat(x[r].offsets[Half]);
          const Floats product = multiply_add(dot, step, has_shared_zero(F) ? offset : offset * scales.second);
          total = multiply_add(product, scales.scale, total);
        }
      }
    }
  }
};

}  // namespace
}  // namespace anyshard
