// Vector types and helpers in the compiler's own vector syntax. An instruction set's file defines
// ANYSHARD_LANES, includes this, adds the primitives that instantiate.h lists, and includes that.
#pragma once

#include "kernels.h"

#if defined(__SANITIZE_ADDRESS__)
#define ANYSHARD_INLINE  // which halves the time that a sanitized build takes
#else
#define ANYSHARD_INLINE __attribute__((always_inline))
#endif

// For loops of a known length: the first keeps their small arrays in registers, and the second keeps the code short.
#define ANYSHARD_UNROLL _Pragma("GCC unroll 16")
#define ANYSHARD_LOOP _Pragma("GCC unroll 1")

namespace anyshard {
namespace {

constexpr int kLanes = ANYSHARD_LANES;

constexpr float kInfinity = __builtin_inff();

using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Floats = float __attribute__((vector_size(4 * kLanes)));

template <class Vector>
ANYSHARD_INLINE inline Vector load(const void* from) {
  Vector v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

template <class Vector>
ANYSHARD_INLINE inline void store(void* to, Vector v) {
  __builtin_memcpy(to, &v, sizeof v);
}

ANYSHARD_INLINE inline Floats splat(float x) { return x - Floats{}; }
ANYSHARD_INLINE inline Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
ANYSHARD_INLINE inline Ints to_ints(Floats x) { return __builtin_convertvector(x, Ints); }
ANYSHARD_INLINE inline Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7fffffff); }

// Magnitudes order as their bits do, with NaN as the largest. This takes the bits of the largest one.
ANYSHARD_INLINE inline float finite_or_nan(uint32_t bits) {
  return bits < 0x7f800000 ? load<float>(&bits) : __builtin_nanf("");
}

using FourFloats = float __attribute__((vector_size(16)));
using FourWords = uint32_t __attribute__((vector_size(16)));

constexpr auto kAdd = [](auto a, auto b) ANYSHARD_INLINE { return a + b; };
constexpr auto kLarger = [](auto a, auto b) ANYSHARD_INLINE { return a > b ? a : b; };

// Combines each lane with the one half a vector away, until four are left.
template <class Four, class Vector, class Combine>
ANYSHARD_INLINE inline Four fold_to(Vector v, const Combine& combine) {
  constexpr int kParts = sizeof(Vector) / sizeof(Four);
  Four parts[kParts];
  store(parts, v);
  for (int half = kParts / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) parts[i] = combine(parts[i], parts[i + half]);
  }
  return parts[0];
}

// The same, until one is left.
template <class Four, class Vector, class Combine>
ANYSHARD_INLINE inline auto fold(Vector v, const Combine& combine) {
  const Four four = fold_to<Four>(v, combine);
  const Four two = combine(four, Four{four[2], four[3], four[0], four[1]});
  return combine(two, Four{two[1], two[0], two[3], two[2]})[0];
}

ANYSHARD_INLINE inline FourFloats pair_sums(FourFloats a, FourFloats b) {
  return FourFloats{a[0], a[2], b[0], b[2]} + FourFloats{a[1], a[3], b[1], b[3]};
}

ANYSHARD_INLINE inline float lane_sum(Floats v) { return fold<FourFloats>(v, kAdd); }
ANYSHARD_INLINE inline uint32_t lane_sum(Words v) { return fold<FourWords>(v, kAdd); }
ANYSHARD_INLINE inline float lane_max(Floats v) { return fold<FourFloats>(v, kLarger); }

// The `lane_sum` of each of four vectors, in fewer instructions.
ANYSHARD_INLINE inline FourFloats lane_sums(const Floats (&vectors)[4]) {
  const auto halves = [&](int i) ANYSHARD_INLINE {
    const FourFloats a = fold_to<FourFloats>(vectors[i], kAdd), b = fold_to<FourFloats>(vectors[i + 1], kAdd);
    return FourFloats{a[0], a[1], b[0], b[1]} + FourFloats{a[2], a[3], b[2], b[3]};
  };
  return pair_sums(halves(0), halves(2));
}

// Adds up an array in 16 running sums, whatever the vectors' width, so that all CPUs get the same bits.
struct OrderedSum {
  static constexpr int kVectors = 16 / kLanes;
  Floats sums[kVectors] = {};

  // Takes the vector with this index in the array.
  ANYSHARD_INLINE void add(int index, Floats v) { sums[index % kVectors] += v; }

  // Either of these ends the sum.
  ANYSHARD_INLINE Floats lanes() {
    for (int half = kVectors / 2; half > 0; half /= 2) {
      for (int i = 0; i < half; ++i) sums[i] += sums[i + half];
    }
    return sums[0];
  }
  ANYSHARD_INLINE float result() { return lane_sum(lanes()); }
};

ANYSHARD_INLINE inline void prefetch(const void* address, int64_t ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(address) + ahead));
}

// The same, for more than the first level of the cache would hold.
ANYSHARD_INLINE inline void prefetch_far(const void* address, int64_t ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(address) + ahead), 0, 2);
}

// The nearest whole number within [low, high], ties to even. NaN gives low.
ANYSHARD_INLINE inline Floats round_within(Floats x, Floats low, Floats high) {
  x = x > low ? x : low;
  x = x < high ? x : high;
  return (x + kNoFraction) - kNoFraction;
}

// The nearest whole number in two's complement, for magnitudes below 2^22. Others give any bits.
ANYSHARD_INLINE inline Words nearest_whole(Floats x) { return (Words)(x + kNoFraction) - (Words)splat(kNoFraction); }

template <int Value>
struct Constant {
  constexpr operator int() const { return Value; }
};

// Calls body(0) ... body(Count - 1) with compile-time indices, which keeps small arrays in registers.
template <int Count, class Body>
ANYSHARD_INLINE inline void unroll(Body&& body) {
  if constexpr (Count > 0) {
    unroll<Count - 1>(body);
    body(Constant<Count - 1>{});
  }
}

// Calls body(value) with a value of 1 to Most as a compile-time constant.
template <int Most, class Body>
ANYSHARD_INLINE inline void specialize(int64_t value, Body&& body) {
  unroll<Most>([&](auto i) ANYSHARD_INLINE {
    if (value == i + 1) body(Constant<i + 1>{});
  });
}

}  // namespace
}  // namespace anyshard
