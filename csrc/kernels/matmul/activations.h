// Float activations to int8, with one scale for each block of 32.
#pragma once

#include "bfloat16.h"
#include "kernels/vectors.h"
#include "rotation.h"

namespace anyshard {
namespace {

// scale = max|x| / 127 and code = round(x / scale). A NaN or an infinity makes the scale NaN.
inline void quantize_block(const float* x, float zero, ActivationBlock& out) {
  // Magnitudes order as their bits do, and NaN is then the largest.
  int32_t largest = 0;
  for (int i = 0; i < kBlock; ++i) {
    const int32_t bits = load<int32_t>(x + i) & 0x7fffffff;
    largest = bits > largest ? bits : largest;
  }
  const float scale = largest < 0x7f800000 ? load<float>(&largest) / 127.0f : __builtin_nanf("");
  const float divisor = scale == 0.0f ? 1.0f : scale;
  int32_t codes[kBlock];
  for (int i = 0; i < kBlock; i += kLanes) {
    store(codes + i, to_ints(round_within(load<Floats>(x + i) / divisor, splat(-127), splat(127))));
  }
  int32_t sum = 0;
  for (int i = 0; i < kBlock; ++i) {
    out.codes[i] = static_cast<int8_t>(codes[i]);
    sum += codes[i];
  }
  out.scale = scale;
  out.offset = -zero * static_cast<float>(sum) * scale;
}

inline float widened(float value) { return value; }
inline float widened(uint16_t bits) { return from_bfloat16(bits); }

ANYSHARD_INLINE inline void scale_and_rotate(float* x, const float* column_scales) {
  Floats values[kBlockVectors];
  for (int v = 0; v < kBlockVectors; ++v) {
    values[v] = load<Floats>(x + v * kLanes) * load<Floats>(column_scales + v * kLanes);
  }
  rotate_along(values);
  for (int v = 0; v < kBlockVectors; ++v) store(x + v * kLanes, values[v]);
}

template <class Value>
void quantize_rows(const Matmul& p, int64_t first, int64_t rows) {
  const Format& f = p.weight.format;
  const float zero = f.zero_point ? 1.0f : shared_zero(f.bits);
  ActivationBlock* out = p.activations + first * f.blocks;
  for (int64_t block = 0; block < f.blocks; ++block) {
    const int64_t column = block * kBlock - f.lead;
    float column_scales[kBlock];
    if (p.weight.column_scales) {
      for (int i = 0; i < kBlock; ++i) column_scales[i] = widened(p.weight.column_scales[block * kBlock + i]);
    }
    for (int64_t row = first; row < first + rows; ++row) {
      const Value* x = static_cast<const Value*>(p.x) + (p.x_rows ? p.x_rows[row] : row) * f.k;
      float values[kBlock];
      if (column >= 0 && column + kBlock <= f.k) {
        for (int i = 0; i < kBlock; ++i) values[i] = widened(x[column + i]);
      } else {
        for (int i = 0; i < kBlock; ++i) values[i] = column + i >= 0 && column + i < f.k ? widened(x[column + i]) : 0;
      }
      if (p.weight.column_scales) scale_and_rotate(values, column_scales);
      quantize_block(values, zero, *out++);
    }
  }
}

void quantize_tile(const Matmul& p, int64_t tile) {
  const int64_t first = tile * kTileRows, rows = least(kTileRows, p.m - first);
  (p.is_bfloat16 ? quantize_rows<uint16_t> : quantize_rows<float>)(p, first, rows);
}

}  // namespace
}  // namespace anyshard
