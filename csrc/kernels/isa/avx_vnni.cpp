// AVX-VNNI: AVX-512's dot product instruction, on 16 registers of 256 bits.
#include "avx.h"

namespace anyshard {
namespace {

constexpr int kTileRows = 6, kTileVectors = 2;
constexpr int kWideTileRows = 6, kWideTileVectors = 2;
constexpr int kStreams = 1, kWideStreamRows = kTileRows;
constexpr int kSumLimit = INT32_MAX, kDotBits = 8;

ANYSHARD_INLINE inline Ints dot(Ints sum, Words codes, Ints quad) {
  // With the intrinsic, GCC copies each sum to another register and back.
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(codes), "x"(quad));
  return sum;
}

ANYSHARD_INLINE inline Ints widen(Ints sum) { return sum; }

ANYSHARD_INLINE inline Ints dot_pairs(Ints sum, Ints a, Ints b) {
  return (Ints)_mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b);
}

}  // namespace
}  // namespace anyshard

#include "kernels/instantiate.h"

namespace anyshard {
extern const Kernels kAvxVnni = kKernels<>;
}
