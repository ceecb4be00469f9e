// What AVX2 and AVX-VNNI share.
#pragma once

#include <immintrin.h>

#define ANYSHARD_LANES 8
#include "kernels/vectors.h"

namespace anyshard {
namespace {

ANYSHARD_INLINE inline Ints widen_bytes(const int8_t* from) { return (Ints)_mm256_cvtepi8_epi16(load<__m128i>(from)); }

ANYSHARD_INLINE inline Words widen_shorts(const uint16_t* from) {
  return (Words)_mm256_cvtepu16_epi32(load<__m128i>(from));
}

ANYSHARD_INLINE inline void store_bytes(int8_t* to, const Words (&block)[4]) {
  const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32((__m256i)block[0], (__m256i)block[1]),
                                           _mm256_packs_epi32((__m256i)block[2], (__m256i)block[3]));
  store(to, _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

ANYSHARD_INLINE inline Words load_table(const uint8_t* from) {
  return (Words)_mm256_broadcastsi128_si256(load<__m128i>(from));
}

ANYSHARD_INLINE inline Words look_up(Words table, Words indices) {
  return (Words)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
}

ANYSHARD_INLINE inline Words opaque(Words value) {
  asm("" : "+x"(value));
  return value;
}

ANYSHARD_INLINE inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

ANYSHARD_INLINE inline Floats load_halves(const uint16_t* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }

}  // namespace
}  // namespace anyshard
