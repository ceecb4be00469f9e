#include "embedding.h"

#include <algorithm>
#include <bit>

#include "bfloat16.h"
#include "checks.h"

namespace anyshard {
namespace {

float from_half(uint16_t half) {
  const uint32_t rest = half & 0x7fff, sign = static_cast<uint32_t>(half >> 15) << 31;
  // Subnormals go through an integer, as a thread may be set to read subnormal floats as zeros.
  if (rest < 0x400) return std::bit_cast<float>(sign | std::bit_cast<uint32_t>(rest * 0x1p-24f));
  const uint32_t exponent_offset = rest < 0x7c00 ? 127 - 15 : 255 - 31;
  return std::bit_cast<float>(sign | ((rest << 13) + (exponent_offset << 23)));
}

// Takes one channel's words of a block, which lie a panel apart.
void unpack_block(const uint32_t* words, int bits, uint8_t (&codes)[kBlock]) {
  uint32_t quads[kQuads] = {};
  for (int width = 8, below = 0; width > 0; below += bits & width, width /= 2) {
    for (int quad = 0; (bits & width) && quad < kQuads; ++quad) {
      const uint32_t word = words[(below + (quad & (width - 1))) * kPanel];
      quads[quad] |= (word >> (quad & -width) & ((1u << width) - 1) * 0x01010101u) << below;
    }
  }
  __builtin_memcpy(codes, quads, sizeof codes);
}

void read_codes(const uint32_t* words, int bits, float (&values)[kBlock]) {
  const int part_bits = bits == kWideBits ? bits / 2 : bits;
  std::ranges::fill(values, 0.0f);
  for (int below = 0; below < bits; below += part_bits) {
    uint8_t codes[kBlock];
    unpack_block(words + below * kPanel, part_bits, codes);
    for (int i = 0; i < kBlock; ++i) values[i] += static_cast<float>(codes[i] << below);
  }
}

void rotate_block(float (&values)[kBlock]) {
  for (int stride = 1; stride < kBlock; stride *= 2) {
    float next[kBlock];
    for (int i = 0; i < kBlock / 2; ++i) {
      next[i] = values[2 * i] + values[2 * i + 1];
      next[kBlock / 2 + i] = values[2 * i] - values[2 * i + 1];
    }
    std::ranges::copy(next, values);
  }
}

void dequantize_channel(const PackedWeight& weight, int64_t channel, float* out) {
  const Format& f = weight.format;
  const int64_t panel = channel / kPanel, lane = channel % kPanel;
  for (int64_t block = 0; block < f.blocks; ++block) {
    float values[kBlock];
    read_codes(weight.codes + (panel * f.blocks + block) * f.bits * kPanel + lane, f.bits, values);
    for (int first = 0; first < kBlock; first += kBlock / 2) {
      const int64_t group = panel * group_count(f) + group_of(f, block * kBlock + first);
      const uint16_t* grid = weight.scales + group * group_stride(f.zero_point) + lane;
      const float scale = from_half(grid[0]), zero = f.zero_point ? from_half(grid[kPanel]) : shared_zero(f.bits);
      for (int i = first; i < first + kBlock / 2; ++i) values[i] = (values[i] - zero) * scale;
    }
    if (weight.column_scales) {
      rotate_block(values);
      for (int i = 0; i < kBlock; ++i) values[i] *= from_bfloat16(weight.column_scales[block * kBlock + i]);
    }
    std::copy_n(values, least(kBlock, f.k - block * kBlock), out + block * kBlock);
  }
}

}  // namespace

void Embedding::check(int64_t rank, int64_t ranks, int64_t width) const {
  const bool is_split = rows.size() != 1;
  check_counts(rows, is_split ? ranks : 1);
  const int64_t own_rows = rows[is_split ? rank : 0];
  if (const auto* packed = std::get_if<PackedWeight>(&table)) {
    const Format& f = packed->format;
    require(f.n == own_rows && f.k == width && f.lead == 0, "an embedding has the wrong size");
    require(!packed->column_order, "an embedding cannot be permuted");
  } else {
    const auto* halves = std::get_if<HalfTable>(&table);
    const int64_t size = halves ? halves->bits.size() : std::get<std::span<const float>>(table).size();
    require(size == own_rows * width, "an embedding has the wrong size");
  }
}

void Embedding::read_row(int64_t own_row, int64_t width, float* out) const {
  if (const auto* packed = std::get_if<PackedWeight>(&table)) {
    dequantize_channel(*packed, own_row, out);
  } else if (const auto* halves = std::get_if<HalfTable>(&table)) {
    const uint16_t* bits = halves->bits.data() + own_row * width;
    for (int64_t i = 0; i < width; ++i) out[i] = halves->is_bfloat16 ? from_bfloat16(bits[i]) : from_half(bits[i]);
  } else {
    std::copy_n(std::get<std::span<const float>>(table).data() + own_row * width, width, out);
  }
  for (int64_t i = 0; i < width; ++i) out[i] *= scale;
}

}  // namespace anyshard
