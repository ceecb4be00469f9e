// What Arm's two kernel sets share.
#pragma once

#include <arm_neon.h>

#define ANYSHARD_LANES 4
#include "kernels/vectors.h"

namespace anyshard {
namespace {

constexpr int kTileRows = 4, kTileVectors = 4;
constexpr int kWideTileRows = 6, kWideTileVectors = 4;
constexpr int kStreams = 1, kWideStreamRows = kTileRows;
constexpr int kSumLimit = INT32_MAX;

ANYSHARD_INLINE inline Ints widen(Ints sum) { return sum; }

ANYSHARD_INLINE inline Ints dot_pairs(Ints sum, Ints a, Ints b) {
  const int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
  const int32x4_t products = vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
  return (Ints)((Words)sum + (Words)products);
}

ANYSHARD_INLINE inline Ints widen_bytes(const int8_t* from) { return (Ints)vmovl_s8(vld1_s8(from)); }

ANYSHARD_INLINE inline Words widen_shorts(const uint16_t* from) { return (Words)vmovl_u16(vld1_u16(from)); }

ANYSHARD_INLINE inline void store_bytes(int8_t* to, const Words (&block)[8]) {
  const auto shorts = [&](int v) { return (int8x16_t)vuzp1q_s16((int16x8_t)block[v], (int16x8_t)block[v + 1]); };
  for (int v = 0; v < 8; v += 4) vst1q_s8(to + v * kLanes, vuzp1q_s8(shorts(v), shorts(v + 2)));
}

ANYSHARD_INLINE inline Words load_table(const uint8_t* from) { return load<Words>(from); }

ANYSHARD_INLINE inline Words opaque(Words value) {
  asm("" : "+w"(value));
  return value;
}

ANYSHARD_INLINE inline Words look_up(Words table, Words indices) {
  return (Words)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
}

ANYSHARD_INLINE inline Floats multiply_add(Floats a, Floats b, Floats c) {
  return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

ANYSHARD_INLINE inline Floats load_halves(const uint16_t* from) {
  return (Floats)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}

}  // namespace
}  // namespace anyshard
