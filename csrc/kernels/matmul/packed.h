// Reads the levels and the scales of a weight where they are stored. Each lane is one channel.
#pragma once

#include "kernels/vectors.h"

namespace anyshard {
namespace {

constexpr int kPanelVectors = kPanel / kLanes;
constexpr uint32_t kEachByte = 0x01010101u;
// How far ahead a weight is fetched. Several streams share what the cache can have under way.
constexpr int kStreamBytes = kStreams == 1 ? 8192 : 1024;

// Where a channel's codes and scales start. Those of the rest of its panel lie beside them.
struct Channels {
  const uint32_t* codes;
  const uint16_t* scales;
};

inline Channels channels_at(const PackedWeight& weight, int64_t channel) {
  const Format& f = weight.format;
  const int64_t panel = channel / kPanel, lane = channel % kPanel;
  return {weight.codes + panel * f.blocks * f.bits * kPanel + lane,
          weight.scales + panel * group_count(f) * group_stride(f) + lane};
}

// A level that is too wide for `dot` goes in as its low bits and its high bits.
constexpr int parts_of(const Form& f) { return f.level_bits > kDotBits ? 2 : 1; }
constexpr int part_bits(const Form& f) { return f.level_bits / parts_of(f); }

// One byte for each code of a quad, from the planes of a block.
template <int Bits, int Quad, int Width = 8>
ANYSHARD_INLINE inline Words join_planes(const uint32_t* words) {
  if constexpr (!(Bits & Width)) {
    return join_planes<Bits, Quad, Width / 2>(words);
  } else {
    constexpr int below = Bits & ~(2 * Width - 1), at = Quad / Width * Width;
    const Words word = load<Words>(words + (below + Quad % Width) * kPanel);
    const Words moved = word >> (at > below ? at - below : 0) << (below > at ? below - at : 0);
    const Words field = moved & (((1u << Width) - 1) << below) * kEachByte;
    if constexpr (Bits % Width) return field | join_planes<Bits, Quad, Width / 2>(words);
    return field;
  }
}

// A format's table, in registers.
struct Table {
  Words low, high;

  ANYSHARD_INLINE explicit Table(const Format& f) : low(load_table(f.table)), high(load_table(f.table + 16)) {}

  // Takes each index's low 4 bits, and its fifth as the top bit of a byte.
  ANYSHARD_INLINE Words levels(Words indices, Words fifth_bits) const {
    using Bytes = int8_t __attribute__((vector_size(sizeof(Words))));
    return (Words)((Bytes)fifth_bits < 0 ? (Bytes)look_up(high, indices) : (Bytes)look_up(low, indices));
  }
  ANYSHARD_INLINE Words levels(Words indices) const { return levels(indices & 15 * kEachByte, indices << 3); }
};

constexpr uint32_t kMirror = (1 << kTrellisLevelBits) - 1;  // level ^ kMirror is kMirror - level

struct Scales {
  Floats scale;
  Floats second;  // the zero point or the minimum, if the grid has one
};

// Some vectors of channels. A trellis must be read in order, from the start of a group.
template <Form F, int Vectors>
class Packed {
 public:
  // There are channels for each panel that the vectors lie in.
  ANYSHARD_INLINE Packed(const Table& table, const Channels* panels) : table_(table), panels_(panels) {}

  // Each byte of a lane goes on from where the byte below it ends.
  ANYSHARD_INLINE void start_wide_group(int64_t last_block) {
    if constexpr (F.levels == Levels::kTrellis) {
      ANYSHARD_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        last_[v] = join_planes<kLowBits, kQuads - 1>(words(last_block, v)) << 8;
        before_last_[v] = join_planes<kLowBits, kQuads - 2>(words(last_block, v)) << 8;
      }
    }
  }

  // A byte for each level of a quad, or for one part of each.
  template <int Quad, int Part>
  ANYSHARD_INLINE Words quad(int64_t block, int v) {
    if constexpr (F.bits == kLongBits) {
      return join_planes<F.bits / 2, Quad>(words(block, v) + Part * F.bits / 2 * kPanel);
    } else if constexpr (F.levels == Levels::kTrellis) {
      const Words codes = opaque(join_planes<kLowBits, Quad>(words(block, v))), indices = codes ^ before_last_[v];
      const Words mirror = look_up(Words{} + kMirror * 0x01000100u, last_[v]);
      Words levels = look_up(table_.low, indices);
      if constexpr (F.bits > 4)
        levels = table_.levels(indices, load<Words>(words(block, v) + 4 * kPanel) << (7 - Quad));
      before_last_[v] = last_[v], last_[v] = codes;
      return levels ^ mirror;
    } else if constexpr (F.levels == Levels::kTable) {
      return look_up(part<Part>(table_.low), join_planes<F.bits, Quad>(words(block, v)));
    } else {
      return part<Part>(join_planes<F.bits, Quad>(words(block, v)));
    }
  }

  // Of a block, or of one half of it. `group` counts whole groups of `group_blocks`.
  ANYSHARD_INLINE Scales scales(int64_t block, int64_t group, int half, int v) const {
    const int64_t index = has_factors(F) ? group : group * spans_in_block(F) + half;
    const uint16_t* grid = panels_[v / kPanelVectors].scales + v % kPanelVectors * kLanes + index * group_stride(F);
    Scales found{load_halves(grid), has_shared_zero(F) ? Floats{} : load_halves(grid + kPanel)};
    if constexpr (has_factors(F)) {
      constexpr int width = factor_bits(F);
      const unsigned span = static_cast<unsigned>(block) % kFactorBlocks * spans_in_block(F) + half;
      const unsigned bit = span * half_floats(F) * width;
      grid += (half_floats(F) + bit / 16) * kPanel;
      const Words fields = widen_shorts(grid);
      if constexpr (F.grid == Grid::kFactors) {
        found.scale *= to_floats((Ints)(fields << (24 - bit % 16)) >> 24);
      } else {
        found.scale *= to_floats((Ints)(fields >> bit % 16 & ((1 << width) - 1)));
        found.second *= to_floats((Ints)(fields >> (bit % 16 + width) & ((1 << width) - 1)));
      }
    }
    if (v % kPanelVectors == 0 && (half == 0 || !has_factors(F))) prefetch(grid, kStreamBytes / 4);
    return found;
  }

  ANYSHARD_INLINE void fetch_ahead(int64_t block) const {
    ANYSHARD_UNROLL
    for (int v = 0; v < Vectors; v += kPanelVectors) {
      ANYSHARD_UNROLL
      for (int line = 0; line < F.bits; ++line) prefetch(words(block, v) + line * kPanel, kStreamBytes);
    }
  }

 private:
  static constexpr int kLowBits = least(F.bits, 4);

  ANYSHARD_INLINE const uint32_t* words(int64_t block, int v) const {
    return panels_[v / kPanelVectors].codes + v % kPanelVectors * kLanes + block * F.bits * kPanel;
  }

  template <int Part>
  ANYSHARD_INLINE static Words part(Words levels) {
    return parts_of(F) == 1 ? levels : levels >> 4 * Part & 15 * kEachByte;
  }

  const Table& table_;
  const Channels* panels_;
  Words last_[Vectors] = {}, before_last_[Vectors] = {};
};

// Some blocks of a strip, with a byte for each part of each level, and with float scales.
struct Chunk {
  static constexpr int kVectors = 16384 / sizeof(Words);  // its levels fill half of a small L1 cache

  Words levels[kVectors];                // [block][part][quad][vector]
  Scales scales[kVectors / kQuads * 2];  // [block][half][vector], of a wide group only in its first block
};

// Unpacks one vector of channels, for a chunk of `vectors`. The blocks are whole wide groups, if the form has those.
template <Form F>
void unpack(const Format& f, Channels channels, int64_t begin, int64_t end, int vectors, Words* __restrict levels,
            Scales* __restrict scales) {
  const Table table(f);
  Packed<F, 1> packed(table, &channels);
  int64_t group = begin / f.group_blocks, group_end = (group + 1) * f.group_blocks;
  for (int64_t block = begin; block < end; ++block, scales += spans_in_block(F) * vectors) {
    if (block == group_end) ++group, group_end += f.group_blocks;
    if (block % rotated_blocks(F) == 0) {
      packed.start_wide_group(least(block + kWideBlocks, end) - 1);
      for (int half = 0; half < spans_in_block(F); ++half)
        scales[half * vectors] = packed.scales(block, group, half, 0);
    }
    unroll<parts_of(F) * kQuads>([&](auto i) ANYSHARD_INLINE {
      *levels = packed.template quad<i % kQuads, i / kQuads>(block, 0);
      levels += vectors;
    });
  }
}

}  // namespace
}  // namespace anyshard
