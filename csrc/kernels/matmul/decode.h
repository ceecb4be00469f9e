// Turns codes back into floats: for the gradient of a layer's input, and for the rows of an embedding.
#pragma once

#include "activations.h"
#include "multiply.h"

namespace anyshard {
namespace {

// The stored values of a vector of channels, in up to kWideBlocks blocks.
class DecodedBlocks {
 public:
  DecodedBlocks(const PackedWeight& weight, int64_t first_channel, int64_t begin, int64_t end) : f_(weight.format) {
    form_kernels(f_).unpack_vector(f_, channels_at(weight, first_channel), begin, end, 1, levels_, scales_);
  }

  // Calls take(column, values) for each column of one of the blocks.
  template <class Take>
  ANYSHARD_INLINE void read(int64_t block, const Take& take) const {
    const int parts = parts_of(f_), shift = part_bits(f_);
    const Words* quads = levels_ + block * parts * kQuads;
    for (int q = 0; q < kQuads; ++q) {
      const Scales& scales = scales_[is_wide(f_) ? 0 : (block * kQuads + q) * spans_in_block(f_) / kQuads];
      const Floats zero =
          f_.grid == Grid::kZeroPoint ? scales.second : splat(has_shared_zero(f_) ? shared_zero(f_.level_bits) : 0);
      const Floats minimum = f_.grid == Grid::kMinimums ? scales.second : Floats{};
      const Words low = quads[q], high = parts == 2 ? quads[kQuads + q] : Words{};
      for (int i = 0; i < 4; ++i) {
        const Words level = (low >> 8 * i & 0xff) | (high >> 8 * i & 0xff) << shift;
        take(4 * q + i, (to_floats((Ints)level) - zero) * scales.scale - minimum);
      }
    }
  }

 private:
  const Format& f_;
  Words levels_[kWideBlocks * 2 * kQuads];
  Scales scales_[kWideBlocks * 2];
};

void decode_panel(const Decoding& d, int64_t panel) {
  for (int64_t first = 0; first < d.blocks; first += kWideBlocks) {
    const int64_t count = least(kWideBlocks, d.blocks - first), begin = d.first_block + first;
    for (int64_t channel = panel * kPanel; channel < (panel + 1) * kPanel; channel += kLanes) {
      const DecodedBlocks decoded(d.weight, channel, begin, begin + count);
      for (int64_t block = 0; block < count; ++block) {
        float* out = d.out + (first + block) * kBlock * d.out_stride + channel;
        decoded.read(block,
                     [out, stride = d.out_stride](int column, Floats values) { store(out + column * stride, values); });
      }
    }
  }
}

void dequantize_channel(const PackedWeight& weight, int64_t channel, float* out) {
  const Format& f = weight.format;
  const int lane = channel % kLanes;
  for (int64_t first = 0; first < f.blocks; first += kWideBlocks) {
    const int64_t count = least(kWideBlocks, f.blocks - first), columns = least(count * kBlock, f.k - first * kBlock);
    const DecodedBlocks decoded(weight, channel - lane, first, first + count);
    Floats values[kWideBlocks][kBlockVectors];
    float* own = reinterpret_cast<float*>(values);
    for (int64_t block = 0; block < count; ++block) {
      decoded.read(block, [&](int column, Floats all) { own[block * kBlock + column] = all[lane]; });
      if (weight.column_scales) rotate_along<1>(values + block);
    }
    if (is_wide(f)) rotate_blocks(own, count, kBlockVectors);
    for (int64_t i = 0, column = first * kBlock; i < columns; ++i, ++column) {
      out[column] = weight.column_scales ? own[i] * from_bfloat16(weight.column_scales[column]) : own[i];
    }
  }
}

}  // namespace
}  // namespace anyshard
