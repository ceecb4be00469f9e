// How keys and values are cached, which is the same on every CPU.
//
// A key or a value is scale * codes, with codes of 16 or 8 bits. So attention's products are integer sums, which are
// exact in any order, and which take half the instructions that floats do. A tile holds 64 tokens of one KV head:
//
//   key codes     [4 panels][width / 2][16 tokens][2]       the pair is two neighbouring features
//   value codes   [width / 16 panels][32][16 features][2]   the pair is the tokens t and t + 32
//   key scales    float [64]   what a code of 1 stands for
//   value scales  float [64]   what the largest code stands for, since attention squares it and it must not underflow
#pragma once

#include "kernels/matmul/format.h"

namespace anyshard {

constexpr int kTileTokens = 64;
constexpr int kMaxHeadDim = 512;

// No sum can overflow. Queries, 16-bit keys and each tile's attention weights are scaled to at most this length, and
// values so that a feature's codes in one tile are at most twice as long. The dot product is then below 2^31.
constexpr float kCodeLength = 32700;

struct TileFormat {
  int64_t width;  // the head's features, padded with zeros to a multiple of 32
  int bits;
};

// One token's place in a tile.
struct Slot {
  int64_t head_dim;
  TileFormat format;
  char* tile;
  int64_t token;
};

namespace {

constexpr int largest_value_code(int bits) { return bits == 16 ? 8191 : 127; }

constexpr int64_t values_offset(const TileFormat& f) { return kTileTokens * f.width * f.bits / 8; }
constexpr int64_t key_scales_offset(const TileFormat& f) { return 2 * values_offset(f); }
constexpr int64_t value_scales_offset(const TileFormat& f) { return key_scales_offset(f) + 4 * kTileTokens; }
constexpr int64_t tile_bytes(const TileFormat& f) { return value_scales_offset(f) + 4 * kTileTokens; }

inline float& key_scale(const Slot& slot) {
  return reinterpret_cast<float*>(slot.tile + key_scales_offset(slot.format))[slot.token];
}

inline float& value_scale(const Slot& slot) {
  return reinterpret_cast<float*>(slot.tile + value_scales_offset(slot.format))[slot.token];
}

// Where a feature of a token lies among the tile's key codes.
constexpr int64_t key_index(const TileFormat& f, int64_t token, int64_t feature) {
  return token / kPanel * kPanel * f.width + feature / 2 * 2 * kPanel + token % kPanel * 2 + feature % 2;
}

constexpr int64_t value_index(int64_t token, int64_t feature) {
  constexpr int half = kTileTokens / 2;
  return feature / kPanel * kPanel * kTileTokens + token % half * 2 * kPanel + feature % kPanel * 2 + token / half;
}

}  // namespace
}  // namespace anyshard
