// Arm NEON with the dot product extension. Its bytes are signed on both sides, which leaves codes 7 bits.
#include <arm_neon.h>

#define ANYSHARD_LANES 4
#include "kernels/vectors.h"

namespace anyshard {
namespace {

constexpr int kTileRows = 4, kTileVectors = 4;
constexpr int kSumLimit = INT32_MAX, kDotBits = 7;

ANYSHARD_INLINE inline Ints dot(Ints sum, Words codes, Ints quad) {
  return (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)codes, (int8x16_t)quad);
}

ANYSHARD_INLINE inline Ints widen(Ints sum) { return sum; }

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
