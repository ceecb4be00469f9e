// Turns codes back into floats, for the gradient of a layer's input.
#pragma once

#include "kernels/vectors.h"
#include "multiply.h"

namespace anyshard {
namespace {

// The codes of a vector of channels in each of a block's columns.
template <int Bits>
void unpack_block(const uint32_t* words, Ints (&columns)[kBlock]) {
  unroll<kQuads>([&](auto quad) ANYSHARD_INLINE {
    const Words bytes = join_planes<Bits, quad>(words);
    for (int i = 0; i < 4; ++i) columns[4 * quad + i] = (Ints)((bytes >> (8 * i)) & 0xff);
  });
}

void unpack_block(int bits, const uint32_t* words, Ints (&columns)[kBlock]) {
  if (bits != kWideBits) {
    specialize<8>(bits, [&](auto width) { unpack_block<width>(words, columns); });
    return;
  }
  constexpr int part_bits = kWideBits / 2;
  Ints high[kBlock];
  unpack_block<part_bits>(words, columns);
  unpack_block<part_bits>(words + part_bits * kPanel, high);
  for (int i = 0; i < kBlock; ++i) columns[i] |= high[i] << part_bits;
}

void decode_block(const Decoding& d, int64_t index) {
  const Format& f = d.weight.format;
  const int64_t block = d.first_block + index, panels = ceil_div(f.n, kPanel);
  constexpr int half = kBlock / 2;
  const int64_t groups[] = {group_of(f, block * kBlock), group_of(f, block * kBlock + half)};
  for (int64_t channel = 0; channel < panels * kPanel; channel += kLanes) {
    const int64_t panel = channel / kPanel, lane = channel % kPanel;
    Ints columns[kBlock];
    unpack_block(f.bits, d.weight.codes + (panel * f.blocks + block) * f.bits * kPanel + lane, columns);
    for (int part = 0; part < 2; ++part) {
      const uint16_t* grid =
          d.weight.scales + (panel * group_count(f) + groups[part]) * group_stride(f.zero_point) + lane;
      const Floats scale = load_halves(grid);
      const Floats zero = f.zero_point ? load_halves(grid + kPanel) : splat(shared_zero(f.bits));
      for (int i = part * half; i < (part + 1) * half; ++i) {
        store(d.out + (index * kBlock + i) * d.out_stride + channel, (to_floats(columns[i]) - zero) * scale);
      }
    }
  }
}

}  // namespace
}  // namespace anyshard
