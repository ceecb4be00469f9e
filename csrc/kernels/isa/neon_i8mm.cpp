// Arm NEON with the int8 matrix extension, whose instruction does twice the work of a dot product.
#include "neon.h"

#define ANYSHARD_MATRIX_DOT

namespace anyshard {
namespace {

constexpr int kDotBits = 8;

ANYSHARD_INLINE inline Ints dot(Ints sum, Words codes, Ints quad) {
  return (Ints)vusdotq_s32((int32x4_t)sum, (uint8x16_t)codes, (int8x16_t)quad);
}

ANYSHARD_INLINE inline Ints dot_matrix(Ints sum, Words codes, const int8_t* first_row, const int8_t* second_row) {
  return (Ints)vusmmlaq_s32((int32x4_t)sum, (uint8x16_t)codes, vcombine_s8(vld1_s8(first_row), vld1_s8(second_row)));
}

}  // namespace
}  // namespace anyshard

#include "kernels/instantiate.h"

namespace anyshard {
extern const Kernels kNeonI8mm = kKernels<>;
}
