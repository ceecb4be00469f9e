// The packed weight format, which is the same on every CPU, and that of int8 activations.
//
// A weight is scale * (level - zero). Output channels come in panels of 16 and columns in blocks of 32.
//
//   codes   uint32 [panel][block][bits][16]    one word holds a field of 4 consecutive columns (a quad)
//   scales  16 bit [panel][group][field][16]   the fields that the form's `Grid` names
//
// A rotated weight also has column scales, as bfloat16 [block][32]. The product multiplies each input by its
// column's scale, and rotates each block or wide group of them (rotation.h), before they meet the levels.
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
constexpr int kLongBits = 10;  // the one width above 8

constexpr int kWideBlocks = 4;    // of a wide group. A row's last may have half as many.
constexpr int kFactorBlocks = 8;  // of a group whose scales have two levels
constexpr int kTrellisLevelBits = 6;
constexpr int kMaxTable = 32;

// Adding it to a float rounds that to a whole number, ties to even.
constexpr float kNoFraction = 12582912.0f;  // 1.5 * 2^23

// How a code becomes a level.
enum class Levels {
  kCodes,  // it is the level
  kTable,  // table[code]
  // table[code ^ the low 4 bits of the code before the last], mirrored if the last code is odd. A group is one
  // sequence, which starts after zeros: the first column of each of its quads, then the second of each, and so on.
  kTrellis,
};

// What a group stores.
enum class Grid {
  kScale,      // an fp16 scale
  kZeroPoint,  // that, and an fp16 zero point
  kFactors,    // an fp16 scale, and then for each span an int8 by which it is multiplied
  // An fp16 scale and an fp16 minimum, and then a factor of each for each span, of 4 bits for half blocks.
  // The weight is scale * level - minimum.
  kMinimums,
};

// The columns that one integer sum covers. Activations have a scale for each wide group, or else for each block.
enum class Span { kHalfBlock, kBlock, kWideGroup };

// What the kernels must know of a format as they are compiled.
struct Form {
  int bits = 0;
  Grid grid = Grid::kScale;
  Span span = Span::kBlock;
  Levels levels = Levels::kCodes;
  int level_bits = bits;

  friend constexpr bool operator==(const Form&, const Form&) = default;
};

// Each form that is built. One more adds about a second for each instruction set.
// clang-format off
constexpr Form kForms[] = {
    {1}, {2}, {3}, {4}, {5}, {6}, {7}, {8}, {kLongBits},
    {1, Grid::kZeroPoint}, {2, Grid::kZeroPoint}, {3, Grid::kZeroPoint}, {4, Grid::kZeroPoint},
    {5, Grid::kZeroPoint}, {6, Grid::kZeroPoint}, {7, Grid::kZeroPoint}, {8, Grid::kZeroPoint},
    {2, Grid::kZeroPoint, Span::kHalfBlock}, {3, Grid::kScale, Span::kHalfBlock}, {6, Grid::kScale, Span::kHalfBlock},

    {2, Grid::kScale, Span::kWideGroup}, {3, Grid::kScale, Span::kWideGroup}, {4, Grid::kScale, Span::kWideGroup},
    {5, Grid::kScale, Span::kWideGroup}, {6, Grid::kScale, Span::kWideGroup}, {7, Grid::kScale, Span::kWideGroup},
    {8, Grid::kScale, Span::kWideGroup},
    {2, Grid::kScale, Span::kWideGroup, Levels::kTrellis, kTrellisLevelBits},
    {3, Grid::kScale, Span::kWideGroup, Levels::kTrellis, kTrellisLevelBits},
    {4, Grid::kScale, Span::kWideGroup, Levels::kTrellis, kTrellisLevelBits},
    {5, Grid::kScale, Span::kWideGroup, Levels::kTrellis, kTrellisLevelBits},

    {2, Grid::kMinimums, Span::kHalfBlock},                    // Q2_K
    {3, Grid::kFactors, Span::kHalfBlock},                     // Q3_K
    {4, Grid::kMinimums},                                      // Q4_K
    {5, Grid::kMinimums},                                      // Q5_K
    {6, Grid::kFactors, Span::kHalfBlock},                     // Q6_K
    {3, Grid::kFactors, Span::kHalfBlock, Levels::kTable, 7},  // IQ1_M, IQ2_XS and IQ2_S
    {3, Grid::kFactors, Span::kBlock, Levels::kTable, 7},      // IQ1_S and IQ2_XXS
    {4, Grid::kFactors, Span::kBlock, Levels::kTable, 6},      // IQ3_XXS and IQ3_S
    {4, Grid::kFactors, Span::kBlock, Levels::kTable, 8},      // IQ4_XS
    {4, Grid::kScale, Span::kBlock, Levels::kTable, 8},        // IQ4_NL
    {4, Grid::kScale, Span::kBlock, Levels::kTable, 5},        // MXFP4
};
// clang-format on
constexpr int kFormCount = sizeof kForms / sizeof(Form);

// Make one with `make_format`, which checks it.
struct Format : Form {
  int form_index;  // into kForms
  int64_t n, k;    // output channels and input columns
  int64_t lead;    // stored columns before the first real one
  int64_t blocks;
  int64_t group_blocks;
  uint8_t table[kMaxTable];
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
  union {
    // For the block, or for each half: its sum, times minus the zero when all groups share one, else times minus one.
    float offsets[2];
    // In a wide group: where an integer sum that begins at this block starts, so that it ends with the zero taken off.
    struct {
      int32_t plain, winograd;
    } starts;
  };
};

// Internal linkage, so that the linker cannot pick a copy built for another instruction set.
namespace {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

constexpr bool is_wide(const Form& f) { return f.span == Span::kWideGroup; }
constexpr bool has_factors(const Form& f) { return f.grid == Grid::kFactors || f.grid == Grid::kMinimums; }
constexpr bool has_shared_zero(const Form& f) { return f.grid == Grid::kScale || f.grid == Grid::kFactors; }
constexpr float shared_zero(int level_bits) {
  return level_bits == 1 ? 0.5f : static_cast<float>(1 << (level_bits - 1));
}
constexpr int spans_in_block(const Form& f) { return f.span == Span::kHalfBlock ? 2 : 1; }
// How many blocks are rotated together, and share the activations' scale.
constexpr int rotated_blocks(const Form& f) { return is_wide(f) ? kWideBlocks : 1; }

constexpr int half_floats(const Form& f) { return has_shared_zero(f) ? 1 : 2; }
constexpr int factor_bits(const Form& f) { return f.grid == Grid::kMinimums && f.span == Span::kHalfBlock ? 4 : 8; }
// From one group's scales to the next's.
constexpr int group_stride(const Form& f) {
  const int factors = has_factors(f) ? kFactorBlocks * spans_in_block(f) * half_floats(f) : 0;
  return (half_floats(f) + factors * factor_bits(f) / 16) * kPanel;
}
constexpr int64_t group_count(const Format& f) {
  return has_factors(f) ? ceil_div(f.blocks, kFactorBlocks) : ceil_div(f.blocks, f.group_blocks) * spans_in_block(f);
}

// AVX2 sums the first two columns of each quad in one int16, and the last two in another. For levels of up to 6 bits,
// a wide group's activations are rounded so that no such sum of this many blocks can overflow, on any CPU.
constexpr int kBoundedBlocks = 2;
// Their codes also stop here, so that a code plus a level is a byte (winograd.h).
constexpr int kBoundedCode = 96;
constexpr bool is_bounded(const Form& f) { return is_wide(f) && f.level_bits <= kTrellisLevelBits; }

}  // namespace
}  // namespace anyshard
