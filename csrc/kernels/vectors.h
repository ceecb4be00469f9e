// Vector types and helpers in the compiler's own vector syntax. An instruction set's file defines
// ANYSHARD_LANES, includes this, adds the primitives that instantiate.h lists, and includes that.
#pragma once

#include "kernels.h"

#define ANYSHARD_INLINE __attribute__((always_inline))

namespace anyshard {
namespace {

constexpr int kLanes = ANYSHARD_LANES;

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

ANYSHARD_INLINE inline float lane_sum(Floats v) {
  using Four = float __attribute__((vector_size(16)));
  Four parts[kLanes / 4];
  store(parts, v);
  for (int i = 1; i < kLanes / 4; ++i) parts[0] += parts[i];
  return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

constexpr int kPrefetchBytes = 4096;

ANYSHARD_INLINE inline void prefetch(const void* address, int64_t ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(address) + ahead));
}

// The nearest whole number within [low, high], ties to even. NaN gives low.
ANYSHARD_INLINE inline Floats round_within(Floats x, Floats low, Floats high) {
  constexpr float kNoFraction = 12582912.0f;  // 1.5 * 2^23
  x = x > low ? x : low;
  x = x < high ? x : high;
  return (x + kNoFraction) - kNoFraction;
}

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
