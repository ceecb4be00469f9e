// AVX2: byte products are summed in pairs into int16, which bounds how many fit before widening.
#include "avx.h"

namespace anyshard {
namespace {

constexpr int kTileRows = 4, kTileVectors = 2;
constexpr int kWideTileRows = 4, kWideTileVectors = 2;
constexpr int kStreams = 3, kWideStreamRows = kTileRows;
constexpr int kSumLimit = INT16_MAX, kDotBits = 7;

ANYSHARD_INLINE inline Ints dot(Ints sum, Words codes, Ints quad) {
  __m256i total = _mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16((__m256i)codes, (__m256i)quad));
  asm("" : "+x"(total));  // or the compiler regroups the additions into a tree, and runs out of registers
  return (Ints)total;
}

ANYSHARD_INLINE inline Ints widen(Ints sum) { return (Ints)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1)); }

ANYSHARD_INLINE inline Ints dot_pairs(Ints sum, Ints a, Ints b) {
  __m256i total = _mm256_add_epi32((__m256i)sum, _mm256_madd_epi16((__m256i)a, (__m256i)b));
  asm("" : "+x"(total));
  return (Ints)total;
}

}  // namespace
}  // namespace anyshard

#include "kernels/instantiate.h"

namespace anyshard {
extern const Kernels kAvx2 = kKernels<>;
}
