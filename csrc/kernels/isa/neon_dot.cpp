// Arm NEON with the dot product extension. Its bytes are signed on both sides, which leaves codes 7 bits.
#include <arm_neon.h>

#define ANYSHARD_LANES 4
#include "kernels/vectors.h"

namespace anyshard {
namespace {

constexpr int kTileRows = 4, kTileVectors = 4;
constexpr int kStreams = 1;
constexpr int kSumLimit = INT32_MAX, kDotBits = 7;

ANYSHARD_INLINE inline Ints dot(Ints sum, Words codes, Ints quad) {
  return (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)codes, (int8x16_t)quad);
}

ANYSHARD_INLINE inline Ints widen(Ints sum) { return sum; }

ANYSHARD_INLINE inline Ints dot_pairs(Ints sum, Ints a, Ints b) {
  const int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
  const int32x4_t products = vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
  return (Ints)((Words)sum + (Words)products);
}

ANYSHARD_INLINE inline Ints widen_bytes(const int8_t* from) { return (Ints)vmovl_s8(vld1_s8(from)); }

ANYSHARD_INLINE inline Floats multiply_add(Floats a, Floats b, Floats c) {
  return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

ANYSHARD_INLINE inline Floats load_halves(const uint16_t* from) {
  return (Floats)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}

}  // namespace
}  // namespace anyshard

#include "kernels/instantiate.h"

namespace anyshard {
extern const Kernels kNeonDot = kKernels;
}
