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
constexpr int kChunkBytes = 16384;  // unpacked, a chunk fills half of a small L1 cache
constexpr int kPanelVectors = kPanel / kLanes;
// Few rows wait on memory. Their task takes one strip from each of kStreams parts of the weight, block by block.
constexpr int kStreamBytes = kStreams == 1 ? kPrefetchBytes : 1024;  // how far ahead each is fetched

// Where a strip's vectors start. They may lie in different panels.
struct Strip {
  const uint32_t* codes[kTileVectors];
  const uint16_t* scales[kTileVectors];
};

// What the kernel must know of a format as it is compiled.
template <int Bits, bool ZeroPoint, bool HalfGroups = false>
struct Form {
  static constexpr int kBits = Bits;
  static constexpr bool kZeroPoint = ZeroPoint;
  static constexpr int kGroupsInBlock = HalfGroups ? 2 : 1;
  // A code that is too wide for `dot` goes in as its low bits and its high bits.
  static constexpr int kParts = Bits > kDotBits ? 2 : 1;
  static constexpr int kPartBits = Bits / kParts;
  // Unpacked codes of up to 4 bits have the same arithmetic, and so have all that a wide `dot` takes whole.
  static constexpr int kUnpackedBits = kSumLimit == INT32_MAX && kParts == 1 ? kDotBits : Bits < 4 ? 4 : Bits;
  using Unpacked = Form<kUnpackedBits, ZeroPoint, HalfGroups>;
};

// One byte for each code of a quad, from the planes of a block.
template <int Bits, int Quad>
ANYSHARD_INLINE inline Words join_planes(const uint32_t* words) {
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

// Weights read where they are stored: best when few rows use them.
template <int Bits>
struct Packed {
  const Strip& strip;

  template <int Quad, int Part>
  ANYSHARD_INLINE Words quad(int64_t block, int vector) const {
    const uint32_t* words = strip.codes[vector] + block * Bits * kPanel;
    if constexpr (Bits == kWideBits) {
      return join_planes<Bits / 2, Quad>(words + Part * Bits / 2 * kPanel);
    } else if constexpr (Bits > kDotBits) {
      return (join_planes<Bits, Quad>(words) >> (4 * Part)) & 0x0f0f0f0f;
    } else {
      return join_planes<Bits, Quad>(words);
    }
  }

  ANYSHARD_INLINE void fetch_ahead(int64_t block, int vectors) const {
    for (int v = 0; v < vectors; v += kPanelVectors) {
      unroll<Bits>([&](auto line)
                       ANYSHARD_INLINE { prefetch(strip.codes[v] + (block * Bits + line) * kPanel, kStreamBytes); });
    }
  }
};

// One chunk of weights with a byte for each part of each code: unpacked once, and used by a whole band.
template <int Parts>
struct Chunk {
  static constexpr int kBlocks = kChunkBytes / (Parts * kStrip * kBlock);
  int64_t first;
  Words codes[kBlocks][Parts][kQuads][kTileVectors];
  // While the band's first rows run, they fetch the next chunk. Otherwise its memory would be read with no work to do.
  const Strip* next_chunk_of = nullptr;
  int64_t block_bytes, chunk_bytes;

  template <int Bits>
  void fill(const Packed<Bits>& packed, int64_t begin, int64_t end) {
    first = begin;
    block_bytes = Bits * kPanel * sizeof(uint32_t);
    chunk_bytes = (end - begin) * block_bytes;
    for (int64_t block = begin; block < end; ++block) {
      unroll<Parts * kQuads>([&](auto i) ANYSHARD_INLINE {
        constexpr int part = i / kQuads, q = i % kQuads;
        for (int v = 0; v < kTileVectors; ++v)
          codes[block - begin][part][q][v] = packed.template quad<q, part>(block, v);
      });
    }
  }

  template <int Quad, int Part>
  ANYSHARD_INLINE Words quad(int64_t block, int vector) const {
    return codes[block - first][Part][Quad][vector];
  }

  ANYSHARD_INLINE void fetch_ahead(int64_t block, int vectors) const {
    for (int v = 0; next_chunk_of && v < vectors; v += kPanelVectors) {
      for (int64_t line = 0; line < block_bytes; line += 64) {
        prefetch(next_chunk_of->codes[v], block * block_bytes + chunk_bytes + line);
      }
    }
  }
};

// The exact dot products of a block, or of one half of it. A narrow sum is widened before it can overflow.
template <class F, int Half, int Rows, int Vectors, class Weights>
ANYSHARD_INLINE inline void dot_block(const Weights& weights, int64_t block, const ActivationBlock* x,
                                      Ints (&dots)[Rows][Vectors]) {
  constexpr int quads = kQuads / F::kGroupsInBlock;
  constexpr int run = least(quads, kSumLimit / (2 * 127 << F::kPartBits));
  unroll<F::kParts * quads / run>([&](auto pass) ANYSHARD_INLINE {
    constexpr int first = Half * quads + pass * run % quads, part = pass * run / quads, shift = part * F::kPartBits;
    Ints sums[Rows][Vectors] = {};
    unroll<run>([&](auto i) ANYSHARD_INLINE {
      Words codes[Vectors];
      unroll<Vectors>([&](auto v) ANYSHARD_INLINE { codes[v] = weights.template quad<first + i, part>(block, v); });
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

// Adds one block of one register tile to `totals`.
template <class F, int Rows, int Vectors, class Weights>
ANYSHARD_INLINE inline void add_block(const Weights& weights, const Strip& strip, int64_t block, int64_t group,
                                      const ActivationBlock* rows, Floats* __restrict totals) {
  weights.fetch_ahead(block, Vectors);
  unroll<F::kGroupsInBlock>([&](auto half) ANYSHARD_INLINE {
    Ints dots[Rows][Vectors] = {};
    dot_block<F, half>(weights, block, rows, dots);
    unroll<Vectors>([&](auto v) ANYSHARD_INLINE {
      const uint16_t* grid = strip.scales[v] + (group * F::kGroupsInBlock + half) * group_stride(F::kZeroPoint);
      if constexpr (v * kLanes % kPanel == 0) prefetch(grid, kStreamBytes / 4);
      const Floats scale = load_halves(grid);
      unroll<Rows>([&](auto r) ANYSHARD_INLINE {
        Floats offset = splat(rows[r].offsets[half]);
        if constexpr (F::kZeroPoint) offset *= load_halves(grid + kPanel);
        const Floats product = multiply_add(to_floats(dots[r][v]), splat(rows[r].scale), offset);
        Floats& total = totals[r * kTileVectors + v];
        total = multiply_add(product, scale, total);
      });
    });
  });
}

// Adds blocks [begin, end) of one register tile to `totals`.
template <class F, int Rows, int Vectors, class Weights>
__attribute__((noinline)) void add_tile(const Weights& weights, const Strip& strip, int64_t group_blocks,
                                        const ActivationBlock* x, int64_t begin, int64_t end,
                                        Floats* __restrict totals) {
  int64_t group = begin / group_blocks, group_end = (group + 1) * group_blocks;
  for (int64_t block = begin; block < end; ++block) {
    add_block<F, Rows, Vectors>(weights, strip, block, group, x + block * Rows, totals);
    if (block + 1 == group_end) {
      ++group;
      group_end += group_blocks;
    }
  }
}

using Totals = Floats[kTileVectors];  // of one row

// Adds all blocks of a register tile in each of several strips, whose totals follow each other.
template <class F, int Rows>
__attribute__((noinline)) void add_streams(const Format& f, const Strip* strips, int count, const ActivationBlock* x,
                                           Totals* __restrict totals) {
  for (int64_t block = 0, group = 0, group_end = f.group_blocks; block < f.blocks; ++block) {
    // Unrolled, so that each stream has load instructions of its own. With shared ones, Zen 5 reads half as fast.
    unroll<kStreams>([&](auto s) ANYSHARD_INLINE {
      if (kStreams == 1 || s < count) {
        add_block<F, Rows, kTileVectors>(Packed<F::kBits>{strips[s]}, strips[s], block, group, x + block * Rows,
                                         totals[s * Rows]);
      }
    });
    if (block + 1 == group_end) {
      ++group;
      group_end += f.group_blocks;
    }
  }
}

template <class F>
void add_few_rows(const Format& f, const Strip* strips, int count, const ActivationBlock* x, int64_t rows,
                  Totals* totals) {
  if (kStreams > 1 || rows > 1) {
    return specialize<kTileRows>(rows,
                                 [&](auto known_rows) { add_streams<F, known_rows>(f, strips, count, x, totals); });
  }
  // A CPU that is served best by one sequential stream gets a panel at a time.
  for (int v = 0; v < kTileVectors; v += kPanelVectors) {
    Strip panel;
    for (int i = 0; i < kPanelVectors; ++i) {
      panel.codes[i] = strips->codes[v + i];
      panel.scales[i] = strips->scales[v + i];
    }
    add_tile<F, 1, kPanelVectors>(Packed<F::kBits>{panel}, panel, f.group_blocks, x, 0, f.blocks, *totals + v);
  }
}

template <class F>
void add_band(const Format& f, const Strip* strips, int count, const ActivationBlock* x, int64_t rows, Totals* totals) {
  if (rows <= kTileRows) return add_few_rows<F>(f, strips, count, x, rows, totals);
  Chunk<F::kParts> chunk;
  for (int64_t begin = 0; begin < f.blocks; begin += chunk.kBlocks) {
    const int64_t end = least(begin + chunk.kBlocks, f.blocks);
    chunk.fill(Packed<F::kBits>{*strips}, begin, end);
    for (int64_t row = 0; row < rows; row += kTileRows) {
      chunk.next_chunk_of = row == 0 ? strips : nullptr;
      specialize<kTileRows>(least(kTileRows, rows - row), [&](auto known_rows) {
        add_tile<typename F::Unpacked, known_rows, kTileVectors>(chunk, *strips, f.group_blocks, x + row * f.blocks,
                                                                 begin, end, totals[row]);
      });
    }
  }
}

// Half groups and wide codes are built only in the forms that `make_format` lets pass.
auto band_kernel(const Format& f) {
  if (f.bits == kWideBits) return add_band<Form<kWideBits, false>>;
  if (f.has_half_groups && f.bits == 2) return add_band<Form<2, true, true>>;
  if (f.has_half_groups) return f.bits == 3 ? add_band<Form<3, false, true>> : add_band<Form<6, false, true>>;
  auto kernel = add_band<Form<1, false>>;
  specialize<8>(f.bits,
                [&](auto bits) { kernel = f.zero_point ? add_band<Form<bits, true>> : add_band<Form<bits, false>>; });
  return kernel;
}

Strip strip_at(const PackedWeight& weight, int64_t first_channel) {
  const Format& f = weight.format;
  Strip strip;
  for (int v = 0; v < kTileVectors; ++v) {
    // A vector past the last channel repeats the first one, and its result is dropped.
    const int64_t channel = first_channel + (first_channel + v * kLanes < f.n ? v * kLanes : 0);
    const int64_t panel = channel / kPanel, lane = channel % kPanel;
    strip.codes[v] = weight.codes + panel * f.blocks * f.bits * kPanel + lane;
    strip.scales[v] = weight.scales + panel * group_count(f) * group_stride(f.zero_point) + lane;
  }
  return strip;
}

void start_totals(const Matmul& p, int64_t first_channel, int64_t rows, Totals* totals) {
  float bias[kStrip] = {};
  const int64_t channels = least(kStrip, p.weight.format.n - first_channel);
  if (p.bias) __builtin_memcpy(bias, p.bias + first_channel, channels * sizeof(float));
  for (int64_t row = 0; row < rows; ++row) __builtin_memcpy(totals[row], bias, sizeof bias);
}

void store_totals(const Matmul& p, int64_t first_row, int64_t first_channel, int64_t rows, const Totals* totals) {
  const int64_t channels = least(kStrip, p.weight.format.n - first_channel);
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

int64_t tasks_per_band(const Matmul& p) {
  return ceil_div(p.weight.format.n, p.m <= kTileRows ? kStreams * kStrip : kStrip);
}

void multiply(const Matmul& p, int64_t band, int64_t task) {
  const Format& f = p.weight.format;
  const int64_t first_row = band * kBandRows, rows = least(kBandRows, p.m - first_row);
  const int64_t stride = tasks_per_band(p) * kStrip;  // in channels, from one of the task's strips to the next
  Strip strips[kStreams] = {};
  Totals totals[kBandRows];
  int count = 0;
  for (int64_t channel = task * kStrip; count < kStreams && channel < f.n; channel += stride, ++count) {
    strips[count] = strip_at(p.weight, channel);
    start_totals(p, channel, rows, totals + count * rows);
  }
  const ActivationBlock* x = p.activations + first_row * f.blocks;
  band_kernel(f)(f, strips, count, x, rows, totals);
  for (int s = 0; s < count; ++s) store_totals(p, first_row, task * kStrip + s * stride, rows, totals + s * rows);
}

}  // namespace
}  // namespace anyshard
