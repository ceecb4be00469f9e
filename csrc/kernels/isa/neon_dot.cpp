// Arm NEON with the dot product extension. Its bytes are signed on both sides, which leaves levels 7 bits.
#include "neon.h"

namespace anyshard {
namespace {

constexpr int kDotBits = 7;

ANYSHARD_INLINE inline Ints dot(Ints sum, Words codes, Ints quad) {
  return (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)codes, (int8x16_t)quad);
}

}  // namespace
}  // namespace anyshard

#include "kernels/instantiate.h"

namespace anyshard {
extern const Kernels kNeonDot = kKernels<>;
}
