// Float activations to int8, with one scale for each block of 32.
#pragma once

#include "bfloat16.h"
#include "kernels/vectors.h"
#include "rotation.h"

namespace anyshard {
namespace {

inline float widened(float value) { return value; }
inline float widened(uint16_t bits) { return from_bfloat16(bits); }

// The 32 values of a row from `column` on. Those outside the row are zeros.
template <class Value>
ANYSHARD_INLINE inline void read_block(const Value* row, int64_t column, int64_t k, float* values) {
  if (column >= 0 && column + kBlock <= k) {
    for (int i = 0; i < kBlock; ++i) values[i] = widened(row[column + i]);
  } else {
    for (int i = 0; i < kBlock; ++i) values[i] = column + i >= 0 && column + i < k ? widened(row[column + i]) : 0;
  }
}

// The same for a row whose values come in this order. One that it names outside the row is zero too.
template <class Value>
ANYSHARD_INLINE inline void gather_block(const Value* row, const int32_t* order, int64_t column, int64_t k,
                                         float* values) {
  for (int i = 0; i < kBlock; ++i) {
    const int64_t input = column + i >= 0 && column + i < k ? order[column + i] : -1;
    values[i] = input >= 0 && input < k ? widened(row[input]) : 0;
  }
}

ANYSHARD_INLINE inline void scale_and_rotate(float* x, const uint16_t* column_scales) {
  for (int i = 0; i < kBlock; ++i) x[i] *= widened(column_scales[i]);
  Floats values[kBlockVectors];
  for (int v = 0; v < kBlockVectors; ++v) values[v] = load<Floats>(x + v * kLanes);
  rotate_along(values);
  for (int v = 0; v < kBlockVectors; ++v) store(x + v * kLanes, values[v]);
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

// A block's steps each wait for the one before. So each step runs for several blocks, which the CPU overlaps.
constexpr int kBlocksAtOnce = 16;

template <class Value>
void quantize_rows(const Matmul& p, int64_t first_row, int64_t rows) {
  const Format& f = p.weight.format;
  const float zero = f.zero_point ? 1.0f : shared_zero(f.bits);
  ActivationBlock* out = p.activations + first_row * f.blocks;
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t x_row = p.x_rows ? p.x_rows[first_row + row] : first_row + row;
    const Value* x = static_cast<const Value*>(p.x) + x_row * f.k;
    for (int64_t first = 0; first < f.blocks; first += kBlocksAtOnce) {
      const int64_t count = least(kBlocksAtOnce, f.blocks - first);
      alignas(64) float values[kBlocksAtOnce][kBlock];
      float scales[kBlocksAtOnce];
      if (const int32_t* order = p.weight.column_order) {
        for (int64_t i = 0; i < count; ++i) gather_block(x, order, (first + i) * kBlock - f.lead, f.k, values[i]);
      } else {
        for (int64_t i = 0; i < count; ++i) read_block(x, (first + i) * kBlock - f.lead, f.k, values[i]);
      }
      for (int64_t i = 0; p.weight.column_scales && i < count; ++i) {
        scale_and_rotate(values[i], p.weight.column_scales + (first + i) * kBlock);
      }
      for (int64_t i = 0; i < count; ++i) scales[i] = scale_of(values[i]);
      for (int64_t i = 0; i < count; ++i) {
        round_block(values[i], scales[i], zero, f.has_half_groups, out[(first + i) * rows + row]);
      }
    }
  }
}

void quantize_tile(const Matmul& p, int64_t tile) {
  const int64_t first = tile * kTileRows, rows = least(kTileRows, p.m - first);
  (p.is_bfloat16 ? quantize_rows<uint16_t> : quantize_rows<float>)(p, first, rows);
}

}  // namespace
}  // namespace anyshard
