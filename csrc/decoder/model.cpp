#include "model.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "bfloat16.h"
#include "sums.h"

namespace anyshard {
namespace {

float from_half(uint16_t half) {
  // The same bits in a float stand for 2^112 times less.
  const float magnitude = __builtin_bit_cast(float, static_cast<uint32_t>(half & 0x7fff) << 13) * 0x1p112f;
  return half >> 15 ? -magnitude : magnitude;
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

int64_t total_of(const Counts& counts) { return start_of(counts, std::ssize(counts)); }

int64_t start_of(const Counts& counts, int64_t rank) {
  return std::accumulate(counts.begin(), counts.begin() + rank, int64_t{0});
}

void Norm::apply(const float* x, float* out) const {
  const int64_t width = weight.size();
  const float mean = subtracts_mean ? sum_of(width, [&](int64_t i) { return x[i]; }) / width : 0;
  const float variance = sum_of(width, [&](int64_t i) { return (x[i] - mean) * (x[i] - mean); }) / width;
  const float inverse = 1 / std::sqrt(variance + epsilon);
  const float offset = weight_offset;  // a local, which the compiler knows that `out` cannot overlap
  for (int64_t i = 0; i < width; ++i) out[i] = (x[i] - mean) * inverse * (offset + weight[i]);
  if (!bias) return;
  for (int64_t i = 0; i < width; ++i) out[i] += bias[i];
}

void Linear::add_bias(float* row, int64_t index) const {
  // A stack has a piece for each expert.
  for (const auto& piece : stacked > 1 && !bias.empty() ? std::span(bias).subspan(index, 1) : std::span(bias)) {
    for (const float value : piece) *row++ += value;
  }
}

int64_t outputs_of(const Projection& projection) {
  int64_t total = 0;
  for (const Linear& linear : projection) total += linear.outputs();
  return total;
}

void Embedding::read_row(int64_t own_row, int64_t width, float* out) const {
  if (packed) {
    dequantize_channel(*packed, own_row, out);
  } else {
    std::copy_n(floats.data() + own_row * width, width, out);
  }
  for (int64_t i = 0; i < width; ++i) out[i] *= scale;
}

}  // namespace anyshard
