// AVX-512 VNNI: one instruction adds 64 byte products into int32.
#include <immintrin.h>

#define ANYSHARD_LANES 16
#include "kernels/vectors.h"

namespace anyshard {
namespace {

constexpr int kTileRows = 6, kTileVectors = 2;
constexpr int kWideTileRows = 6, kWideTileVectors = 4;
constexpr int kStreams = 1, kWideStreamRows = 12;
constexpr int kSumLimit = INT32_MAX, kDotBits = 8;

ANYSHARD_INLINE inline Ints dot(Ints sum, Words codes, Ints quad) {
  // With the intrinsic, GCC copies each sum to another register and back.
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(quad));
  return sum;
}

ANYSHARD_INLINE inline Ints widen(Ints sum) { return sum; }

ANYSHARD_INLINE inline Ints dot_pairs(Ints sum, Ints a, Ints b) {
  return (Ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
}

ANYSHARD_INLINE inline Ints widen_bytes(const int8_t* from) { return (Ints)_mm512_cvtepi8_epi16(load<__m256i>(from)); }

ANYSHARD_INLINE inline Words widen_shorts(const uint16_t* from) {
  return (Words)_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(from));
}

ANYSHARD_INLINE inline void store_bytes(int8_t* to, const Words (&block)[2]) {
  for (int v = 0; v < 2; ++v) store(to + v * kLanes, _mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)block[v]));
}

ANYSHARD_INLINE inline Words load_table(const uint8_t* from) {
  return (Words)_mm512_maskz_broadcast_i32x4(0xffff, load<__m128i>(from));
}

ANYSHARD_INLINE inline Words look_up(Words table, Words indices) {
  return (Words)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
}

ANYSHARD_INLINE inline Words opaque(Words value) { return value; }

ANYSHARD_INLINE inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

ANYSHARD_INLINE inline Floats load_halves(const uint16_t* from) {
  return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from));
}

}  // namespace
}  // namespace anyshard

#include "kernels/instantiate.h"

namespace anyshard {
extern const Kernels kAvx512Vnni = kKernels<>, kAvx512Winograd = kKernels<true>;
}
