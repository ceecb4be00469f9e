// AVX-512 VNNI: one instruction adds 64 byte products into int32.
#include <immintrin.h>

#define ANYSHARD_LANES 16
#include "kernels/vectors.h"

namespace anyshard {
namespace {

constexpr int kTileRows = 6, kTileVectors = 2;
constexpr int kStreams = 1;
constexpr int kSumLimit = INT32_MAX, kDotBits = 8;

ANYSHARD_INLINE inline Ints dot(Ints sum, Words codes, Ints quad) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)codes, (__m512i)quad);
}

ANYSHARD_INLINE inline Ints widen(Ints sum) { return sum; }

ANYSHARD_INLINE inline Ints dot_pairs(Ints sum, Ints a, Ints b) {
  return (Ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
}

ANYSHARD_INLINE inline Ints widen_bytes(const int8_t* from) { return (Ints)_mm512_cvtepi8_epi16(load<__m256i>(from)); }

ANYSHARD_INLINE inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

ANYSHARD_INLINE inline Floats load_halves(const uint16_t* from) {
  return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from));
}

}  // namespace
}  // namespace anyshard

#include "kernels/instantiate.h"

namespace anyshard {
extern const Kernels kAvx512Vnni = kKernels;
}
