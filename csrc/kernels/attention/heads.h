// Prepares one token's heads for attention: RoPE, and the rounding of queries, keys and values to their codes.
#pragma once

#include "kernels/elementwise.h"

namespace anyshard {
namespace {

void apply_rope(const float* cosines, const float* sines, int64_t half, float* head) {
  for_each_vector(half, [&](int64_t at, auto lanes) ANYSHARD_INLINE {
    const Floats a = load_lanes(head + at, lanes), b = load_lanes(head + half + at, lanes);
    const Floats cos = load_lanes(cosines + at, lanes), sin = load_lanes(sines + at, lanes);
    store_lanes(head + at, a * cos - b * sin, lanes);
    store_lanes(head + half + at, b * cos + a * sin, lanes);
  });
}

template <class Value>
struct Narrow {
  typedef Value Vector __attribute__((vector_size(sizeof(Value) * kLanes)));
};

// A head's features, padded with zeros to the tile's width.
class Head {
 public:
  ANYSHARD_INLINE Head(const float* x, int64_t head_dim, int64_t width) : x_(x), vectors_(width / kLanes) {
    if (head_dim == width) return;
    __builtin_memset(padded_, 0, width * sizeof(float));
    x_ = static_cast<const float*>(__builtin_memcpy(padded_, x, head_dim * sizeof(float)));
  }

  // A NaN or an infinity makes it NaN.
  ANYSHARD_INLINE float largest_magnitude() const {
    Words bits{};
    for (int64_t v = 0; v < vectors_; ++v) bits = kLarger(bits, (Words)magnitude(at(v)));
    return finite_or_nan(fold<FourWords>(bits, kLarger));
  }

  // It is never too small, even where the squares underflow. NaN stays.
  ANYSHARD_INLINE float length() const {
    OrderedSum squares;
    for (int64_t first = 0; first < vectors_; first += OrderedSum::kVectors) {
      unroll<OrderedSum::kVectors>([&](auto v) ANYSHARD_INLINE { squares.add(v, at(first + v) * at(first + v)); });
    }
    return kLarger(1e-17f, __builtin_sqrtf(squares.result()));
  }

  // Calls take(first feature, codes) for x / size * codes_per_size. Vectors too small to invert become zeros.
  template <class Take>
  ANYSHARD_INLINE void round(float size, float codes_per_size, const Take& take) const {
    const float factor = size > 1e-33f ? codes_per_size / size : 0;
    for (int64_t v = 0; v < vectors_; ++v) take(v * kLanes, nearest_whole(at(v) * factor));
  }

  // Returns the sum of the codes' squares.
  template <class Code>
  ANYSHARD_INLINE uint32_t round_into(float size, float codes_per_size, Code* out) const {
    Words squares{};
    round(size, codes_per_size, [&](int64_t feature, Words codes) ANYSHARD_INLINE {
      store(out + feature, __builtin_convertvector(codes, typename Narrow<Code>::Vector));
      squares += codes * codes;
    });
    return lane_sum(squares);
  }

 private:
  ANYSHARD_INLINE Floats at(int64_t v) const { return load<Floats>(x_ + v * kLanes); }

  const float* x_;
  int64_t vectors_;
  float padded_[kMaxHeadDim];
};

float round_query(const float* query, int64_t head_dim, int64_t width, int16_t* codes) {
  const Head head(query, head_dim, width);
  const float length = head.length();
  head.round_into(length, kCodeLength, codes);
  return length / kCodeLength;
}

// Its scale is the least power of two at which its codes are short enough. So a key that has been read from the cache
// is written back exactly: at the same scale, or at half of it.
ANYSHARD_INLINE inline float round_key(const Head& key, int16_t* codes) {
  constexpr float kRoundingSlack = 32;  // more than rounding can add to a length
  const float ratio = key.length() / (kCodeLength + kRoundingSlack);
  const uint32_t next_power = (load<uint32_t>(&ratio) & 0x7f800000) + 0x00800000;
  if (!(ratio < kInfinity)) {
    __builtin_memset(codes, 0, kMaxHeadDim * sizeof *codes);
    return __builtin_nanf("");
  }
  float scale = load<float>(&next_power);
  while (key.round_into(scale, 1, codes) > kCodeLength * kCodeLength) scale *= 2;
  return scale;
}

ANYSHARD_INLINE inline float round_key(const Head& key, int8_t* codes) {
  const float largest = key.largest_magnitude();
  key.round_into(largest, 127, codes);
  return largest / 127;
}

// `Pair` is an unsigned number of two codes.
template <class Code, class Pair>
void write_codes(const Slot& slot, const Head& key, const Head& value) {
  const TileFormat format = slot.format;
  Code codes[kMaxHeadDim];
  key_scale(slot) = round_key(key, codes);
  Code* keys = reinterpret_cast<Code*>(slot.tile) + key_index(format, slot.token, 0);
  for (int64_t first = 0; first < format.width; first += kBlock, keys += key_index(format, 0, kBlock)) {
    ANYSHARD_UNROLL
    for (int i = 0; i < kBlock; i += 2) store(keys + key_index(format, 0, i), load<Pair>(codes + first + i));
  }

  using Pairs = typename Narrow<Pair>::Vector;
  constexpr int kBits = 8 * sizeof(Code), kHalf = kTileTokens / 2;
  const int shift = slot.token / kHalf * kBits;
  const Pair own = ((1u << kBits) - 1) << shift, other = ~own;
  Code* values = reinterpret_cast<Code*>(slot.tile + values_offset(format)) + value_index(slot.token % kHalf, 0);
  const float largest = value_scale(slot) = value.largest_magnitude();
  value.round(largest, largest_value_code(kBits), [&](uint64_t feature, Words rounded) ANYSHARD_INLINE {
    Code* pairs = values + value_index(0, feature);
    store(pairs, (load<Pairs>(pairs) & other) | (__builtin_convertvector(rounded << shift, Pairs) & own));
  });
}

void write_slot(const Slot& slot, const float* key, const float* value) {
  const Head own_key(key, slot.head_dim, slot.format.width), own_value(value, slot.head_dim, slot.format.width);
  (slot.format.bits == 16 ? write_codes<int16_t, uint32_t> : write_codes<int8_t, uint16_t>)(slot, own_key, own_value);
}

}  // namespace
}  // namespace anyshard
