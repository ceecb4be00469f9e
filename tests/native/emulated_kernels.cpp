// The kernels with AVX-512's vectors and register tile, on scalar stand-ins for its instructions.
#define ANYSHARD_LANES 16
#include "kernels/vectors.h"

namespace anyshard {
namespace {

constexpr int kTileRows = 6, kTileVectors = 2;
constexpr int kWideTileRows = 6, kWideTileVectors = 4;
constexpr int kStreams = 1, kWideStreamRows = 12;
constexpr int kSumLimit = INT32_MAX, kDotBits = 8;

// Adds the products of the narrow numbers that each lane holds.
template <class A, class B>
__attribute__((noinline)) Ints add_products(Ints sum, const void* a, const void* b) {
  for (unsigned i = 0; i < sizeof(Ints); i += sizeof(A)) {
    const uint32_t product = load<A>(static_cast<const char*>(a) + i) * load<B>(static_cast<const char*>(b) + i);
    sum[i / 4] += product;
  }
  return sum;
}

__attribute__((noinline)) Ints dot(Ints sum, Words codes, Ints quad) {
  return add_products<uint8_t, int8_t>(sum, &codes, &quad);
}
Ints dot_pairs(Ints sum, Ints a, Ints b) { return add_products<int16_t, int16_t>(sum, &a, &b); }
Ints widen(Ints sum) { return sum; }

Ints widen_bytes(const int8_t* from) {
  int16_t wide[2 * kLanes];
  for (int i = 0; i < 2 * kLanes; ++i) wide[i] = from[i];
  return load<Ints>(wide);
}

Words widen_shorts(const uint16_t* from) {
  Words wide;
  for (int i = 0; i < kLanes; ++i) wide[i] = from[i];
  return wide;
}

void store_bytes(int8_t* to, const Words (&block)[kBlock / kLanes]) {
  for (int i = 0; i < kBlock; ++i) to[i] = static_cast<int8_t>(block[i / kLanes][i % kLanes]);
}

Words load_table(const uint8_t* from) {
  Words table{};
  __builtin_memcpy(&table, from, 16);
  return table;
}

__attribute__((noinline)) Words look_up(Words table, Words indices) {
  uint8_t entries[sizeof table], bytes[sizeof indices];
  store(entries, table), store(bytes, indices);
  for (uint8_t& byte : bytes) byte = entries[byte % 16];
  return load<Words>(bytes);
}

Words opaque(Words value) { return value; }

__attribute__((noinline)) Floats multiply_add(Floats a, Floats b, Floats c) {
  for (int i = 0; i < kLanes; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

__attribute__((noinline)) Floats load_halves(const uint16_t* from) {
  Words bits{};
  for (int i = 0; i < kLanes; ++i) bits[i] = (from[i] & 0x8000u) << 16 | (from[i] & 0x7fffu) << 13;
  return (Floats)bits * 0x1p112f;
}

}  // namespace
}  // namespace anyshard

#include "kernels/instantiate.h"

namespace anyshard {
extern const Kernels kEmulated = kKernels<true>;
}
