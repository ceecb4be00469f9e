// bfloat16, as its bits. Internal linkage, as each instruction set builds a copy of its own.
#pragma once

#include <cstdint>

namespace anyshard {
namespace {

// To nearest, ties to even. A NaN stays one.
inline uint16_t to_bfloat16(float value) {
  const auto bits = __builtin_bit_cast(uint32_t, value);
  return value == value ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fc0;
}

inline float from_bfloat16(uint16_t bits) { return __builtin_bit_cast(float, static_cast<uint32_t>(bits) << 16); }

}  // namespace
}  // namespace anyshard
