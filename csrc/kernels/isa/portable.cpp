// Any CPU: 128-bit vectors, which the compiler maps to whatever the baseline instruction set has.
#define ANYSHARD_LANES 4
#include "kernels/vectors.h"

namespace anyshard {
namespace {

constexpr int kTileRows = 2, kTileVectors = 4;
constexpr int kWideTileRows = 2, kWideTileVectors = 4;
constexpr int kStreams = 1, kWideStreamRows = kTileRows;
constexpr int kSumLimit = INT16_MAX, kDotBits = 7;

using Shorts = int16_t __attribute__((vector_size(16)));
using UnsignedShorts = uint16_t __attribute__((vector_size(16)));

ANYSHARD_INLINE inline Ints dot(Ints sum, Words codes, Ints quad) {
  const Shorts even = (Shorts)((UnsignedShorts)quad << 8) >> 8, odd = (Shorts)quad >> 8;
  return (Ints)((UnsignedShorts)sum + (UnsignedShorts)(((Shorts)codes & 0xff) * even + ((Shorts)codes >> 8) * odd));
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

ANYSHARD_INLINE inline Words widen_shorts(const uint16_t* from) {
  Words wide;
  for (int i = 0; i < kLanes; ++i) wide[i] = from[i];
  return wide;
}

ANYSHARD_INLINE inline void store_bytes(int8_t* to, const Words (&block)[kBlock / kLanes]) {
  for (int i = 0; i < kBlock; ++i) to[i] = static_cast<int8_t>(block[i / kLanes][i % kLanes]);
}

ANYSHARD_INLINE inline Words load_table(const uint8_t* from) { return load<Words>(from); }

__attribute__((noinline)) Words look_up(Words table, Words indices) {
  uint8_t entries[sizeof table], bytes[sizeof indices];
  store(entries, table), store(bytes, indices);
  for (uint8_t& byte : bytes) byte = entries[byte % 16];
  return load<Words>(bytes);
}

ANYSHARD_INLINE inline Words opaque(Words value) { return value; }

ANYSHARD_INLINE inline Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

ANYSHARD_INLINE inline Floats load_halves(const uint16_t* from) {
  const Words halves = widen_shorts(from), bits = halves & 0x7fff;
  const Words all_ones_if_not_finite = (Words)(bits >= 0x7c00) & 0x7f800000;
  const Floats normal = (Floats)(((bits << 13) + ((127 - 15) << 23)) | all_ones_if_not_finite);
  const Floats value = bits < 0x400 ? to_floats((Ints)bits) * 0x1p-24f : normal;
  return (Floats)((Words)value | (halves & 0x8000) << 16);
}

}  // namespace
}  // namespace anyshard

#include "kernels/instantiate.h"

namespace anyshard {
extern const Kernels kPortable = kKernels<>;
}
