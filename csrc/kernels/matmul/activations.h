// Float activations to int8, with one scale for each block, or for each wide group.
#pragma once

#include "bfloat16.h"
#include "kernels/vectors.h"
#include "rotation.h"
#include "sums.h"

namespace anyshard {
namespace {

inline float widened(float value) { return value; }
inline float widened(uint16_t bits) { return from_bfloat16(bits); }

ANYSHARD_INLINE inline Floats load_floats(const float* from) { return load<Floats>(from); }
ANYSHARD_INLINE inline Floats load_floats(const uint16_t* from) { return (Floats)(widen_shorts(from) << 16); }

// The values of a row that meet a stored block, in the weight's order of columns. Those outside the row are zeros.
template <class Value>
void gather_block(const Value* row, const int32_t* order, int64_t column, int64_t k, float* values) {
  for (int i = 0; i < kBlock; ++i, ++column) {
    const int64_t input = order && column >= 0 && column < k ? order[column] : column;
    values[i] = input >= 0 && input < k ? widened(row[input]) : 0;
  }
}

// Copies a block. With column scales, it multiplies by those and rotates.
template <class Value>
ANYSHARD_INLINE inline void read_block(const Value* x, const uint16_t* column_scales, float* out) {
  Floats values[kBlockVectors];
  for (int v = 0; v < kBlockVectors; ++v) values[v] = load_floats(x + v * kLanes);
  if (column_scales) {
    for (int v = 0; v < kBlockVectors; ++v) values[v] *= load_floats(column_scales + v * kLanes);
    rotate_along(values);
  }
  for (int v = 0; v < kBlockVectors; ++v) store(out + v * kLanes, values[v]);
}

// max|x| / 127. A NaN or an infinity makes it NaN.
ANYSHARD_INLINE inline float scale_of(const float* x) {
  // Magnitudes order as their bits do, and NaN is then the largest.
  int32_t largest = 0;
  for (int i = 0; i < kBlock; ++i) {
    const int32_t bits = load<int32_t>(x + i) & 0x7fffffff;
    largest = bits > largest ? bits : largest;
  }
  return largest < 0x7f800000 ? load<float>(&largest) / 127.0f : __builtin_nanf("");
}

// code = round(x / scale)
ANYSHARD_INLINE inline void round_block(const float* x, float scale, float zero, bool has_half_groups,
                                        ActivationBlock& out) {
  const float divisor = scale == 0.0f ? 1.0f : scale;
  int32_t codes[kBlock];
  for (int i = 0; i < kBlock; i += kLanes) {
    store(codes + i, to_ints(round_within(load<Floats>(x + i) / divisor, splat(-127), splat(127))));
  }
  int32_t first_half = 0, second_half = 0;
  for (int i = 0; i < kBlock; ++i) out.codes[i] = static_cast<int8_t>(codes[i]);
  for (int i = 0; i < kBlock / 2; ++i) first_half += codes[i], second_half += codes[kBlock / 2 + i];
  out.scale = scale;
  out.offsets[0] = -zero * static_cast<float>(has_half_groups ? first_half : first_half + second_half) * scale;
  out.offsets[1] = -zero * static_cast<float>(second_half) * scale;
}

// The same for a wide group. Where short sums must not overflow, the scale also bounds the codes that each one meets.
ANYSHARD_INLINE inline float wide_scale_of(const float* x, int64_t blocks, const Form& f) {
  constexpr int kColumns = kBoundedBlocks * kBlock, kTerms = kColumns / 2;
  Floats largest{};
  float largest_sum = 0, all = 0;
  for (int64_t first = 0; first < blocks * kBlock; first += kColumns) {
    OrderedSum magnitudes;
    Floats own[2] = {};
    ANYSHARD_UNROLL
    for (int v = 0; v < kColumns / kLanes; ++v) {
      const Floats size = magnitude(load<Floats>(x + first + v * kLanes));
      magnitudes.add(v, size);
      own[v % 2] = kLarger(own[v % 2], size);
    }
    largest = kLarger(largest, kLarger(own[0], own[1]));
    const FourFloats sums = fold_to<FourFloats>(magnitudes.lanes(), kAdd);
    largest_sum = kLarger(largest_sum, kLarger(sums[0] + sums[1], sums[2] + sums[3]));
    all += (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
  // Rounding adds up to a half to each term.
  const float by_sum = is_bounded(f) ? 1 / static_cast<float>((INT16_MAX >> (f.level_bits - 1)) - kTerms / 2 - 1) : 0;
  return all < kInfinity ? kLarger(lane_max(largest) * (1 / 127.0f), largest_sum * by_sum) : __builtin_nanf("");
}

// The group's blocks lie `stride` apart in `out`.
ANYSHARD_INLINE inline void round_wide_group(const float* x, int64_t blocks, float scale, const Form& f,
                                             ActivationBlock* out, int64_t stride) {
  constexpr uint32_t kZeroBits = 0x4b400000;  // of kNoFraction, to which a small whole number adds itself
  const float inverse = scale > 1e-37f ? 1 / scale : 0;
  const uint32_t zero = 1 << (f.level_bits - 1);
  uint32_t start = 0;
  for (int64_t first = 0; first < blocks; first += kBoundedBlocks) {
    Words sum{};
    ANYSHARD_UNROLL
    for (int i = 0; i < kBoundedBlocks; ++i) {
      Words codes[kBlockVectors];
      ANYSHARD_UNROLL
      for (int v = 0; v < kBlockVectors; ++v) {
        codes[v] = (Words)(load<Floats>(x + (first + i) * kBlock + v * kLanes) * inverse + kNoFraction) - kZeroBits;
        sum += codes[v];
      }
      store_bytes(out[(first + i) * stride].codes, codes);
    }
    const FourWords starts = fold_to<FourWords>(sum, kAdd) * -zero;
    const uint32_t low = starts[0] + starts[1], high = starts[2] + starts[3];
    out[first * stride].start = static_cast<int32_t>((low & 0xffff) | high << 16);
    start += low + high;
  }
  if (!kHasShortSums || !is_bounded(f)) out->start = static_cast<int32_t>(start);
  out->scale = scale;
}

// A block's steps each wait for the one before. So each step runs for several blocks, which the CPU overlaps.
constexpr int kBlocksAtOnce = 16;

// Takes up to kBlocksAtOnce, which have each been rotated if the weight is.
ANYSHARD_INLINE inline void round_blocks(float (*values)[kBlock], int64_t count, const Form& f, ActivationBlock* out,
                                         int64_t stride) {
  float scales[kBlocksAtOnce];
  if (is_wide(f)) {
    const auto blocks_at = [&](int64_t i) { return least(kWideBlocks, count - i); };
    for (int64_t i = 0; i < count; i += kWideBlocks) rotate_blocks(values[i], blocks_at(i), kBlockVectors);
    for (int64_t i = 0; i < count; i += kWideBlocks) scales[i] = wide_scale_of(values[i], blocks_at(i), f);
    for (int64_t i = 0; i < count; i += kWideBlocks) {
      round_wide_group(values[i], blocks_at(i), scales[i], f, out + i * stride, stride);
    }
    return;
  }
  const float zero = has_shared_zero(f) ? shared_zero(f.level_bits) : 1.0f;
  for (int64_t i = 0; i < count; ++i) scales[i] = scale_of(values[i]);
  for (int64_t i = 0; i < count; ++i) round_block(values[i], scales[i], zero, spans_in_block(f) == 2, out[i * stride]);
}

template <class Value>
void quantize_rows(const Matmul& p, int64_t first_row, int64_t rows) {
  const Format& f = p.weight.format;
  // Copies, which the compiler knows that no store changes.
  const Form form = f;
  const int64_t lead = f.lead, k = f.k;
  const uint16_t* column_scales = p.weight.column_scales;
  const int32_t* order = p.weight.column_order;
  ActivationBlock* out = p.activations + first_row * f.blocks;
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t x_row = p.x_rows ? p.x_rows[first_row + row] : first_row + row;
    const Value* x = static_cast<const Value*>(p.x) + x_row * f.k;
    for (int64_t first = 0; first < f.blocks; first += kBlocksAtOnce) {
      const int64_t count = least(kBlocksAtOnce, f.blocks - first);
      alignas(64) float values[kBlocksAtOnce][kBlock];
      for (int64_t i = 0; i < count; ++i) {
        const int64_t stored = (first + i) * kBlock, column = stored - lead;
        const uint16_t* own_scales = column_scales ? column_scales + stored : nullptr;
        if (!order && column >= 0 && column + kBlock <= k) {
          prefetch(x + column, 2048), prefetch(x + column, 2048 + 64);
          read_block(x + column, own_scales, values[i]);
        } else {
          gather_block(x, order, column, k, values[i]);
          read_block(values[i], own_scales, values[i]);
        }
      }
      round_blocks(values, count, form, out + first * rows + row, rows);
    }
  }
}

void quantize_tile(const Matmul& p, int64_t tile) {
  const int64_t first = tile * p.tiling.tile_rows, rows = least(p.tiling.tile_rows, p.m - first);
  (p.is_bfloat16 ? quantize_rows<uint16_t> : quantize_rows<float>)(p, first, rows);
}

}  // namespace
}  // namespace anyshard
