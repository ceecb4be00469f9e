// Float activations to int8, with one scale for each block, or for each wide group.
#pragma once

#include "bfloat16.h"
#include "kernels/vectors.h"
#include "rotation.h"
#include "sums.h"
#include "winograd.h"

namespace anyshard {
namespace {

inline float widened(float value) { return value; }
inline float widened(uint16_t bits) { return from_bfloat16(bits); }

ANYSHARD_INLINE inline Floats load_floats(const float* from) { return load<Floats>(from); }
ANYSHARD_INLINE inline Floats load_floats(const uint16_t* from) { return (Floats)(widen_shorts(from) << 16); }

// The values of a row that meet a stored block, in the weight's order of columns. Those outside the row are zeros.
template <class Value>
void gather_block(const Value* row, const int32_t* order, int64_t column, int64_t k, float* values) {
  for (int i = 0; i < kBlock; ++i, ++column) {
    const int64_t input = order && column >= 0 && column < k ? order[column] : column;
    values[i] = input >= 0 && input < k ? widened(row[input]) : 0;
  }
}

// Copies some blocks. With column scales, it multiplies by those and rotates each.
template <int Blocks, class Value>
ANYSHARD_INLINE inline void read_blocks(const Value* x, const uint16_t* column_scales, float* out) {
  Floats values[Blocks][kBlockVectors];
  const auto for_each = [&](const auto& body) ANYSHARD_INLINE {
    unroll<Blocks * kBlockVectors>(
        [&](auto i) ANYSHARD_INLINE { body(values[i / kBlockVectors][i % kBlockVectors], i * kLanes); });
  };
  for_each([&](Floats& v, int at) ANYSHARD_INLINE { v = load_floats(x + at); });
  if (column_scales) {
    for_each([&](Floats& v, int at) ANYSHARD_INLINE { v *= load_floats(column_scales + at); });
    rotate_along<Blocks>(values);
  }
  for_each([&](Floats& v, int at) ANYSHARD_INLINE { store(out + at, v); });
}

// max|x| / 127. A NaN or an infinity makes it NaN.
ANYSHARD_INLINE inline float scale_of(const float* x) {
  int32_t largest = 0;
  for (int i = 0; i < kBlock; ++i) {
    const int32_t bits = load<int32_t>(x + i) & 0x7fffffff;
    largest = bits > largest ? bits : largest;
  }
  return finite_or_nan(largest) / 127.0f;
}

// code = round(x / scale)
ANYSHARD_INLINE inline void round_block(const float* x, float scale, float zero, bool has_half_groups,
                                        ActivationBlock& out) {
  const float divisor = scale == 0.0f ? 1.0f : scale;
  int32_t codes[kBlock];
  for (int i = 0; i < kBlock; i += kLanes) {
    store(codes + i, to_ints(round_within(load<Floats>(x + i) / divisor, splat(-127), splat(127))));
  }
  int32_t first_half = 0, second_half = 0;
  for (int i = 0; i < kBlock; ++i) out.codes[i] = static_cast<int8_t>(codes[i]);
  for (int i = 0; i < kBlock / 2; ++i) first_half += codes[i], second_half += codes[kBlock / 2 + i];
  out.scale = scale;
  out.offsets[0] = -zero * static_cast<float>(has_half_groups ? first_half : first_half + second_half) * scale;
  out.offsets[1] = -zero * static_cast<float>(second_half) * scale;
}

// The bits of four floats, of which the largest is a wide group's scale. Where short sums must not overflow, that also
// bounds the codes that each one meets.
template <int Blocks>
ANYSHARD_INLINE inline FourWords scale_candidates(const float* x, const Form& f) {
  constexpr int kVectors = kBoundedBlocks * kBlockVectors, kTerms = kBoundedBlocks * kBlock / 2;
  Words largest{};
  FourFloats sums[2] = {};
  unroll<Blocks / kBoundedBlocks>([&](auto run) ANYSHARD_INLINE {
    OrderedSum magnitudes;
    Words own{};
    unroll<kVectors>([&](auto v) ANYSHARD_INLINE {
      const Floats size = magnitude(load<Floats>(x + (run * kVectors + v) * kLanes));
      magnitudes.add(v, size);
      own = kLarger(own, (Words)size);
    });
    largest = kLarger(largest, own);
    sums[run] = fold_to<FourFloats>(magnitudes.lanes(), kAdd);
  });
  const FourFloats pairs = pair_sums(sums[0], sums[1]);
  // Rounding adds up to a half to each term.
  const float by_sum = is_bounded(f) ? 1 / static_cast<float>((INT16_MAX >> (f.level_bits - 1)) - kTerms / 2 - 1) : 0;
  const float by_largest = is_bounded(f) ? 1.0f / kBoundedCode : 1 / 127.0f;
  return kLarger((FourWords)(pairs * by_sum),
                 (FourWords)((FourFloats)fold_to<FourWords>(largest, kLarger) * by_largest));
}

// The sums of a wide group's codes, lane by lane.
struct CodeSums {
  Words runs[kWideBlocks / kBoundedBlocks];
  Words winograd_terms;
};

// The group's blocks lie `stride` apart in `out`.
template <int Blocks, bool HasWinograd>
ANYSHARD_INLINE inline CodeSums round_wide_group(const float* x, float inverse, ActivationBlock* out, int64_t stride) {
  CodeSums sums{};
  unroll<Blocks>([&](auto i) ANYSHARD_INLINE {
    Words codes[kBlockVectors];
    unroll<kBlockVectors>([&](auto v) ANYSHARD_INLINE {
      codes[v] = nearest_whole(load<Floats>(x + i * kBlock + v * kLanes) * inverse);
      sums.runs[i / kBoundedBlocks] += codes[v];
    });
    store_bytes(out[i * stride].codes, codes);
    if constexpr (HasWinograd) sums.winograd_terms += activation_terms(codes);
  });
  return sums;
}

template <int Blocks, bool HasWinograd>
ANYSHARD_INLINE inline void write_starts(const CodeSums& sums, const Form& f, ActivationBlock* out, int64_t stride) {
  const uint32_t zero = 1 << (f.level_bits - 1);
  if (kHasShortSums && is_bounded(f)) {
    for (int run = 0; run < Blocks / kBoundedBlocks; ++run) {
      const FourWords starts = fold_to<FourWords>(sums.runs[run], kAdd) * -zero;
      out[run * kBoundedBlocks * stride].starts.plain = ((starts[0] + starts[1]) & 0xffff) | (starts[2] + starts[3])
                                                                                                 << 16;
    }
    return;
  }
  const Words starts = -(sums.runs[0] + sums.runs[1]) << (f.level_bits - 1);
  out->starts.plain = lane_sum(starts);
  if constexpr (HasWinograd) out->starts.winograd = lane_sum(starts - sums.winograd_terms);
}

// A block's steps each wait for the one before. So each step runs for several blocks, which the CPU overlaps.
constexpr int kBlocksAtOnce = 48;

template <bool HasWinograd>
ANYSHARD_INLINE inline void round_wide_groups(float (*values)[kBlock], int64_t count, const Form& f,
                                              ActivationBlock* out, int64_t stride) {
  constexpr int kGroups = kBlocksAtOnce / kWideBlocks;
  const auto for_each_group = [&](const auto& body) ANYSHARD_INLINE {
    int64_t group = 0;
    for (; (group + 1) * kWideBlocks <= count; ++group) body(group, group * kWideBlocks, Constant<kWideBlocks>{});
    if (group * kWideBlocks < count) body(group, group * kWideBlocks, Constant<kWideBlocks / 2>{});
  };
  FourWords candidates[kGroups];
  float inverses[kGroups];
  CodeSums sums[kGroups];
  for_each_group([&](int64_t, int64_t first, auto blocks)
                     ANYSHARD_INLINE { rotate_blocks<blocks>(values[first], kBlockVectors); });
  for_each_group([&](int64_t group, int64_t first, auto blocks)
                     ANYSHARD_INLINE { candidates[group] = scale_candidates<blocks>(values[first], f); });
  for_each_group([&](int64_t group, int64_t first, auto) ANYSHARD_INLINE {
    const float scale = out[first * stride].scale = finite_or_nan(fold<FourWords>(candidates[group], kLarger));
    inverses[group] = scale > 1e-37f ? 1 / scale : 0;
  });
  for_each_group([&](int64_t group, int64_t first, auto blocks) ANYSHARD_INLINE {
    sums[group] = round_wide_group<blocks, HasWinograd>(values[first], inverses[group], out + first * stride, stride);
  });
  for_each_group([&](int64_t group, int64_t first, auto blocks) ANYSHARD_INLINE {
    write_starts<blocks, HasWinograd>(sums[group], f, out + first * stride, stride);
  });
}

// Takes up to kBlocksAtOnce, which have each been rotated if the weight is.
template <bool HasWinograd>
ANYSHARD_INLINE inline void round_blocks(float (*values)[kBlock], int64_t count, const Form& f, ActivationBlock* out,
                                         int64_t stride) {
  if (is_wide(f)) return round_wide_groups<HasWinograd>(values, count, f, out, stride);
  float scales[kBlocksAtOnce];
  const float zero = has_shared_zero(f) ? shared_zero(f.level_bits) : 1.0f;
  for (int64_t i = 0; i < count; ++i) scales[i] = scale_of(values[i]);
  for (int64_t i = 0; i < count; ++i) round_block(values[i], scales[i], zero, spans_in_block(f) == 2, out[i * stride]);
}

template <class Value, bool HasWinograd>
void quantize_rows(const Matmul& p, int64_t first_row, int64_t rows) {
  const Format& f = p.weight.format;
  // Copies, which the compiler knows that no store changes.
  const Form form = f;
  const int64_t lead = f.lead, k = f.k;
  const uint16_t* column_scales = p.weight.column_scales;
  const int32_t* order = p.weight.column_order;
  ActivationBlock* out = p.activations + first_row * f.blocks;
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t x_row = p.x_rows ? p.x_rows[first_row + row] : first_row + row;
    const Value* x = static_cast<const Value*>(p.x) + x_row * f.k;
    for (int64_t first = 0; first < f.blocks; first += kBlocksAtOnce) {
      const int64_t count = least(kBlocksAtOnce, f.blocks - first);
      alignas(64) float values[kBlocksAtOnce][kBlock];
      for (int64_t i = 0; i < count;) {
        constexpr int kRun = 8 / kBlockVectors;  // as many blocks as the registers hold
        const int64_t stored = (first + i) * kBlock, column = stored - lead;
        const uint16_t* own_scales = column_scales ? column_scales + stored : nullptr;
        const int64_t whole = order || column < 0 ? 0 : least(count - i, (k - column) / kBlock);
        if (whole >= kRun) {
          for (int line = 0; line < 2 * kRun; ++line) prefetch(x + column, 2048 + 64 * line);
          read_blocks<kRun>(x + column, own_scales, values[i]);
        } else if (whole > 0) {
          read_blocks<1>(x + column, own_scales, values[i]);
        } else {
          gather_block(x, order, column, k, values[i]);
          read_blocks<1>(values[i], own_scales, values[i]);
        }
        i += whole >= kRun ? kRun : 1;
      }
      round_blocks<HasWinograd>(values, count, form, out + first * rows + row, rows);
    }
  }
}

template <bool HasWinograd>
void quantize_tile(const Matmul& p, int64_t tile) {
  const int64_t first = tile * p.tiling.tile_rows, rows = least(p.tiling.tile_rows, p.m - first);
  (p.is_bfloat16 ? quantize_rows<uint16_t, HasWinograd> : quantize_rows<float, HasWinograd>)(p, first, rows);
}

}  // namespace
}  // namespace anyshard
