// Any CPU: 128-bit vectors, which the compiler maps to whatever the baseline instruction set has.
#define ANYSHARD_LANES 4
#include "kernels/vectors.h"

namespace anyshard {
namespace {

constexpr int kTileRows = 2, kTileVectors = 4;
constexpr int kStreams = 1;
constexpr int kSumLimit = INT16_MAX, kDotBits = 7;

using Shorts = int16_t __attribute__((vector_size(16)));
using UnsignedShorts = uint16_t __attribute__((vector_size(16)));

ANYSHARD_INLINE inline Ints dot(Ints sum, Words codes, Ints quad) {
  const Shorts even = (Shorts)((UnsignedShorts)quad << 8) >> 8, odd = (Shorts)quad >> 8;
  return (Ints)((Shorts)sum + ((Shorts)codes & 0xff) * even + ((Shorts)codes >> 8) * odd);
}

ANYSHARD_INLINE inline Ints widen(Ints sum) { return ((Ints)((Words)sum << 16) >> 16) + (sum >> 16); }

ANYSHARD_INLINE inline Ints dot_pairs(Ints sum, Ints a, Ints b) {
  const auto low = [](Ints pairs) { return (Ints)((Words)pairs << 16) >> 16; };
  return (Ints)((Words)sum + (Words)(low(a) * low(b)) + (Words)((a >> 16) * (b >> 16)));
}

ANYSHARD_INLINE inline Ints widen_bytes(const int8_t* from) {
  using Bytes = int8_t __attribute__((vector_size(8)));
  return (Ints) __builtin_convertvector(load<Bytes>(from), Shorts);
}

ANYSHARD_INLINE inline Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

ANYSHARD_INLINE inline Floats load_halves(const uint16_t* from) {
  const Words halves = {from[0], from[1], from[2], from[3]}, bits = halves & 0x7fff;
  const Words all_ones_if_not_finite = (Words)(bits >= 0x7c00) & 0x7f800000;
  const Floats normal = (Floats)(((bits << 13) + ((127 - 15) << 23)) | all_ones_if_not_finite);
  const Floats value = bits < 0x400 ? to_floats((Ints)bits) * 0x1p-24f : normal;
  return (Floats)((Words)value | (halves & 0x8000) << 16);
}

}  // namespace
}  // namespace anyshard

#include "kernels/instantiate.h"

namespace anyshard {
extern const Kernels kPortable = kKernels;
}
