// The integer matrix product. For each row and channel, over the blocks in order:
//
//   sum += weight scale * (activation scale * dot(weight codes, activation codes) + zero * offset)
//
// The order is the same in every tile, so a row's result does not depend on the rows beside it.
#pragma once

#include "bfloat16.h"
#include "kernels/vectors.h"

namespace anyshard {
namespace {

// A task is a band of rows times a strip of channels. It takes the columns a chunk at a time.
constexpr int kStrip = kTileVectors * kLanes;
constexpr int kBandRows = 16 * kTileRows;
constexpr int kChunkBlocks = 16384 / (kStrip * kBlock);  // unpacked, a chunk fills half of a small L1 cache
constexpr int kPanelVectors = kPanel / kLanes;

// Where a strip's vectors start. They may lie in different panels.
struct Strip {
  const uint32_t* codes[kTileVectors];
  const uint16_t* scales[kTileVectors];
};

// Weights read where they are stored: best when few rows use them.
template <int Bits>
struct Packed {
  const Strip& strip;

  // One byte for each code of a quad.
  template <int Quad>
  ANYSHARD_INLINE Words quad(int64_t block, int vector) const {
    const uint32_t* words = strip.codes[vector] + block * Bits * kPanel;
    Words codes{};
    unroll<4>([&](auto plane) ANYSHARD_INLINE {
      constexpr int width = 8 >> plane;
      if constexpr (Bits & width) {
        constexpr int below = Bits & ~(2 * width - 1), at = Quad / width * width;
        constexpr uint32_t mask = (((1u << width) - 1) << below) * 0x01010101u;
        const Words word = load<Words>(words + (below + Quad % width) * kPanel);
        if constexpr (at >= below) {
          codes |= (word >> (at - below)) & mask;
        } else {
          codes |= (word << (below - at)) & mask;
        }
      }
    });
    return codes;
  }

  ANYSHARD_INLINE void fetch_ahead(int64_t block, int vectors) const {
    for (int v = 0; v < vectors; v += kPanelVectors) {
      unroll<Bits>([&](auto line)
                       ANYSHARD_INLINE { prefetch(strip.codes[v] + (block * Bits + line) * kPanel, kPrefetchBytes); });
    }
  }
};

// One chunk of weights with a byte for each code: unpacked once, and used by a whole band.
struct Unpacked {
  int64_t first;
  Words codes[kChunkBlocks][kQuads][kTileVectors];

  template <int Bits>
  void fill(const Packed<Bits>& packed, int64_t begin, int64_t end) {
    first = begin;
    for (int64_t block = begin; block < end; ++block) {
      packed.fetch_ahead(block, kTileVectors);
      unroll<kQuads>([&](auto q) ANYSHARD_INLINE {
        for (int v = 0; v < kTileVectors; ++v) codes[block - begin][q][v] = packed.template quad<q>(block, v);
      });
    }
  }

  template <int Quad>
  ANYSHARD_INLINE Words quad(int64_t block, int vector) const {
    return codes[block - first][Quad][vector];
  }

  ANYSHARD_INLINE void fetch_ahead(int64_t, int) const {}
};

// The exact dot products of one block. Codes too wide for `dot` go in as two nibbles, and a narrow sum
// is widened before it can overflow.
template <int Bits, int Rows, int Vectors, class Weights>
ANYSHARD_INLINE inline void dot_block(const Weights& weights, int64_t block, const ActivationBlock* x,
                                      Ints (&dots)[Rows][Vectors]) {
  constexpr int parts = Bits > kDotBits ? 2 : 1, part_bits = Bits / parts;
  constexpr int run = least(kQuads, kSumLimit / (2 * 127 << part_bits));
  unroll<parts * kQuads / run>([&](auto pass) ANYSHARD_INLINE {
    constexpr int first = pass * run % kQuads, shift = pass * run / kQuads * part_bits;
    Ints sums[Rows][Vectors] = {};
    unroll<run>([&](auto i) ANYSHARD_INLINE {
      Words codes[Vectors];
      unroll<Vectors>([&](auto v) ANYSHARD_INLINE {
        codes[v] = weights.template quad<first + i>(block, v);
        if constexpr (parts == 2) codes[v] = (codes[v] >> shift) & 0x0f0f0f0f;
      });
      unroll<Rows>([&](auto r) ANYSHARD_INLINE {
        const Ints quad = Ints{} + load<int32_t>(x[r].codes + 4 * (first + i));
        unroll<Vectors>([&](auto v) ANYSHARD_INLINE { sums[r][v] = dot(sums[r][v], codes[v], quad); });
      });
    });
    unroll<Rows>([&](auto r) ANYSHARD_INLINE {
      unroll<Vectors>([&](auto v) ANYSHARD_INLINE { dots[r][v] += widen(sums[r][v]) * (1 << shift); });
    });
  });
}

// Adds blocks [begin, end) of one register tile to `totals`.
template <int Bits, bool ZeroPoint, int Rows, int Vectors, class Weights>
__attribute__((noinline)) void add_tile(const Weights& weights, const Strip& strip, int64_t group_blocks,
                                        const ActivationBlock* x, int64_t begin, int64_t end,
                                        Floats* __restrict totals) {
  int64_t group = begin / group_blocks, group_end = (group + 1) * group_blocks;
  for (int64_t block = begin; block < end; ++block) {
    weights.fetch_ahead(block, Vectors);
    const ActivationBlock* rows = x + block * Rows;
    Ints dots[Rows][Vectors] = {};
    dot_block<Bits>(weights, block, rows, dots);
    unroll<Vectors>([&](auto v) ANYSHARD_INLINE {
      const uint16_t* halves = strip.scales[v] + group * group_stride(ZeroPoint);
      if constexpr (v * kLanes % kPanel == 0) prefetch(halves, kPrefetchBytes / 4);
      const Floats scale = load_halves(halves);
      unroll<Rows>([&](auto r) ANYSHARD_INLINE {
        Floats offset = splat(rows[r].offset);
        if constexpr (ZeroPoint) offset *= load_halves(halves + kPanel);
        const Floats product = multiply_add(to_floats(dots[r][v]), splat(rows[r].scale), offset);
        Floats& total = totals[r * kTileVectors + v];
        total = multiply_add(product, scale, total);
      });
    });
    if (block + 1 == group_end) ++group, group_end += group_blocks;
  }
}

template <int Bits, bool ZeroPoint>
void add_band(const Format& f, const Strip& strip, const ActivationBlock* x, int64_t rows,
              Floats (*totals)[kTileVectors]) {
  // One row waits on memory, which serves one sequential stream best: so a panel at a time.
  for (int v = 0; rows == 1 && v < kTileVectors; v += kPanelVectors) {
    Strip panel;
    for (int i = 0; i < kPanelVectors; ++i) panel.codes[i] = strip.codes[v + i], panel.scales[i] = strip.scales[v + i];
    add_tile<Bits, ZeroPoint, 1, kPanelVectors>(Packed<Bits>{panel}, panel, f.group_blocks, x, 0, f.blocks,
                                                *totals + v);
  }
  if (rows == 1) return;

  const Packed<Bits> packed{strip};
  const bool unpacks = rows > kTileRows;
  // Up to 4 bits the arithmetic on unpacked codes is the same, and so it is for all that `dot` takes whole.
  constexpr int kUnpackedBits = kSumLimit == INT32_MAX && Bits <= kDotBits ? kDotBits : Bits < 4 ? 4 : Bits;
  for (int64_t begin = 0; unpacks && begin < f.blocks; begin += kChunkBlocks) {
    const int64_t end = least(begin + kChunkBlocks, f.blocks);
    Unpacked unpacked;
    unpacked.fill(packed, begin, end);
    for (int64_t row = 0; row < rows; row += kTileRows) {
      specialize<kTileRows>(least(kTileRows, rows - row), [&](auto count) {
        add_tile<kUnpackedBits, ZeroPoint, count, kTileVectors>(unpacked, strip, f.group_blocks, x + row * f.blocks,
                                                                begin, end, totals[row]);
      });
    }
  }
  specialize<kTileRows - 1>(unpacks ? 0 : rows - 1, [&](auto more) {
    add_tile<Bits, ZeroPoint, more + 1, kTileVectors>(packed, strip, f.group_blocks, x, 0, f.blocks, *totals);
  });
}

void multiply(const Matmul& p, int64_t band, int64_t strip_index) {
  const Format& f = p.weight.format;
  const int64_t first_row = band * kBandRows, rows = least(kBandRows, p.m - first_row);
  const int64_t first_channel = strip_index * kStrip, channels = least(kStrip, f.n - first_channel);

  Strip strip;
  for (int v = 0; v < kTileVectors; ++v) {
    // A vector past the last channel repeats the first one, and its result is dropped.
    const int64_t channel = first_channel + (v * kLanes < channels ? v * kLanes : 0);
    const int64_t panel = channel / kPanel, lane = channel % kPanel;
    strip.codes[v] = p.weight.codes + panel * f.blocks * f.bits * kPanel + lane;
    strip.scales[v] = p.weight.scales + panel * group_count(f) * group_stride(f.zero_point) + lane;
  }

  Floats totals[kBandRows][kTileVectors];
  float bias[kStrip] = {};
  if (p.bias) __builtin_memcpy(bias, p.bias + first_channel, channels * sizeof(float));
  for (int64_t row = 0; row < rows; ++row) __builtin_memcpy(totals[row], bias, sizeof bias);

  const ActivationBlock* x = p.activations + first_row * f.blocks;
  specialize<8>(f.bits, [&](auto bits) {
    (f.zero_point ? add_band<bits, true> : add_band<bits, false>)(f, strip, x, rows, totals);
  });

  for (int64_t row = 0; row < rows; ++row) {
    const int64_t at = (first_row + row) * p.out_stride + first_channel;
    if (p.is_bfloat16) {
      float values[kStrip];
      __builtin_memcpy(values, totals[row], sizeof values);
      for (int64_t i = 0; i < channels; ++i) static_cast<uint16_t*>(p.out)[at + i] = to_bfloat16(values[i]);
    } else if (float* out = static_cast<float*>(p.out) + at; channels == kStrip) {
      __builtin_memcpy(out, totals[row], sizeof totals[row]);  // a constant size is inlined
    } else {
      __builtin_memcpy(out, totals[row], channels * sizeof(float));
    }
  }
}

}  // namespace
}  // namespace anyshard
