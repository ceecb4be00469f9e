// AVX-VNNI: AVX-512's dot product instruction, on 16 registers of 256 bits.
#include <immintrin.h>

#define ANYSHARD_LANES 8
#include "kernels/vectors.h"

namespace anyshard {
namespace {

constexpr int kTileRows = 6, kTileVectors = 2;
constexpr int kStreams = 1;
constexpr int kSumLimit = INT32_MAX, kDotBits = 8;

ANYSHARD_INLINE inline Ints dot(Ints sum, Words codes, Ints quad) {
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)codes, (__m256i)quad);
}

ANYSHARD_INLINE inline Ints widen(Ints sum) { return sum; }

ANYSHARD_INLINE inline Ints dot_pairs(Ints sum, Ints a, Ints b) {
  return (Ints)_mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b);
}

ANYSHARD_INLINE inline Ints widen_bytes(const int8_t* from) { return (Ints)_mm256_cvtepi8_epi16(load<__m128i>(from)); }

ANYSHARD_INLINE inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

ANYSHARD_INLINE inline Floats load_halves(const uint16_t* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }

}  // namespace
}  // namespace anyshard

#include "kernels/instantiate.h"

namespace anyshard {
extern const Kernels kAvxVnni = kKernels;
}
