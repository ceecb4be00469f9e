// The packed weight format, which is the same on every CPU, and that of int8 activations.
//
// A weight is scale * (code - zero). Output channels come in panels of 16 and columns in blocks of 32.
//
//   codes   uint32 [panel][block][bits][16]   one word holds a field of 4 consecutive columns (a quad)
//   scales  fp16   [panel][group][1 or 2][16] the scale, then the zero point if there is one
//
// A rotated weight also has column scales, as bfloat16 [block][32]. The product multiplies each input by its
// column's scale, and rotates each block of them (rotation.h), before they meet the codes.
//
// A permuted weight has a column order, as int32 [k]: the input that each stored column meets.
//
// A code is split, low bits first, into planes of 8, 4, 2 and 1 bits (7 = 4 + 2 + 1). A plane of width p
// takes p words; quad q lies in its word q % p, at bit q / p * p of each byte. A code of 10 bits is stored as two of 5.
#pragma once

#include <cstdint>

namespace anyshard {

constexpr int kPanel = 16;
constexpr int kBlock = 32;
constexpr int kQuads = kBlock / 4;
constexpr int kWideBits = 10;  // the one width above 8

// Adding it to a float rounds that to a whole number, ties to even.
constexpr float kNoFraction = 12582912.0f;  // 1.5 * 2^23

// Make one with `make_format`, which checks it.
struct Format {
  int64_t n, k;  // output channels and input columns
  int64_t lead;  // stored columns before the first real one
  int64_t blocks;
  int64_t group_blocks;
  int bits;
  bool zero_point;
  bool has_half_groups;  // then each half of a block is a group
};

struct PackedWeight {
  Format format;
  const uint32_t* codes;
  const uint16_t* scales;
  const uint16_t* column_scales = nullptr;  // null unless it is rotated
  const int32_t* column_order = nullptr;    // null unless it is permuted
};

// 32 activations of one row: value = scale * code.
struct ActivationBlock {
  int8_t codes[kBlock];
  float scale;
  // The block's sum, times minus the zero point when all groups share one, else times minus one.
  // For a weight with half groups, the same for each half.
  float offsets[2];
};

// Internal linkage, so that the linker cannot pick a copy built for another instruction set.
namespace {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr float shared_zero(int bits) { return bits == 1 ? 0.5f : static_cast<float>(1 << (bits - 1)); }
constexpr int64_t group_count(const Format& f) {
  return f.has_half_groups ? 2 * f.blocks : ceil_div(f.blocks, f.group_blocks);
}
constexpr int64_t group_of(const Format& f, int64_t column) {
  return column / (f.has_half_groups ? kBlock / 2 : f.group_blocks * kBlock);
}
constexpr int group_stride(bool zero_point) { return zero_point ? 2 * kPanel : kPanel; }

}  // namespace
}  // namespace anyshard
