#include "cache.h"

#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <new>
#include <numeric>
#include <utility>

#include "checks.h"
#include "sum_of.h"

namespace anyshard {
namespace {

constexpr int64_t kExtentBytes = 64 << 20;
constexpr int64_t kMaxExtents = 1 << 20;

// A NaN or an infinity makes it NaN.
float largest_magnitude(const float* x, int64_t count) {
  // Magnitudes order as their bits do, and NaN is then the largest.
  int32_t largest = 0;
  for (int64_t i = 0; i < count; ++i) largest = std::max(largest, __builtin_bit_cast(int32_t, x[i]) & 0x7fffffff);
  return largest < 0x7f800000 ? __builtin_bit_cast(float, largest) : NAN;
}

// It is never too small, even where the squares underflow. NaN stays.
float length_of(const float* x, int64_t count) {
  return std::max(std::sqrt(sum_of(count, [&](int64_t i) { return x[i] * x[i]; })), 1e-17f);
}

// Rounds x / size * codes_per_size. Vectors too small to invert become zeros.
void round_all(const float* x, int64_t count, float size, float codes_per_size, int16_t* codes) {
  const float factor = size > 1e-33f ? codes_per_size / size : 0;
  // The low bits of each sum are the nearest whole number.
  for (int64_t i = 0; i < count; ++i) codes[i] = __builtin_bit_cast(int32_t, x[i] * factor + kNoFraction);
}

// Its scale is the least power of two at which its codes are short enough. So a key that has been read from the cache
// is written back exactly: at the same scale, or at half of it.
float round_key(const float* key, int64_t count, int16_t* codes) {
  constexpr float kRoundingSlack = 32;  // more than rounding can add to a length
  const float length = length_of(key, count);
  if (!std::isfinite(length)) {
    std::fill_n(codes, count, 0);
    return NAN;
  }
  int exponent;
  std::frexp(length / (kCodeLength + kRoundingSlack), &exponent);
  for (float scale = std::ldexp(1.0f, exponent);; scale *= 2) {
    round_all(key, count, scale, 1, codes);
    if (std::inner_product(codes, codes + count, codes, 0) <= kCodeLength * kCodeLength) return scale;
  }
}

template <class Code>
void write_codes(const Slot& slot, const int16_t* key, const int16_t* value) {
  const TileFormat format = slot.format;
  Code* keys = reinterpret_cast<Code*>(slot.tile) + key_index(format, slot.token, 0);
  Code* values = reinterpret_cast<Code*>(slot.tile + values_offset(format)) + value_index(slot.token, 0);
  for (int64_t first = 0; first < format.width; first += kPanel) {
    for (int i = 0; i < kPanel; ++i) {
      keys[key_index(format, 0, first) + key_index(format, 0, i)] = key[first + i];
      values[value_index(0, first) + value_index(0, i)] = value[first + i];
    }
  }
}

template <class Code>
void read_codes(const Slot& slot, float key_scale, float value_scale, float* key, float* value) {
  const TileFormat format = slot.format;
  const Code* keys = reinterpret_cast<const Code*>(slot.tile);
  const Code* values = reinterpret_cast<const Code*>(slot.tile + values_offset(format));
  // Dividing first gives the largest value back exactly, and so the same scale if it is written again.
  const float largest_code = largest_value_code(format.bits);
  for (int64_t i = 0; i < slot.head_dim; ++i) {
    key[i] = keys[key_index(format, slot.token, i)] * key_scale;
    value[i] = values[value_index(slot.token, i)] / largest_code * value_scale;
  }
}

float& key_scale(const Slot& slot) {
  return reinterpret_cast<float*>(slot.tile + key_scales_offset(slot.format))[slot.token];
}

float& value_scale(const Slot& slot) {
  return reinterpret_cast<float*>(slot.tile + value_scales_offset(slot.format))[slot.token];
}

}  // namespace

CacheShape::CacheShape(std::vector<CacheLayer> layers) : layers_(std::move(layers)) {
  for (int64_t layer = 0; layer < std::ssize(layers_); ++layer) {
    const auto [kv, bits] = layers_[layer];
    require(bits == 8 || bits == 16, "a KV cache has 8 or 16 bits");
    require(0 < kv.head_dim && kv.head_dim <= kMaxHeadDim, "a head must have from 1 to 512 features");
    offsets_.push_back(offsets_.back() + checked_product({kv.heads, tile_bytes(format(layer))}));
    require(is_size(page_bytes()), "a page of the KV cache is too large");
  }
}

TileFormat CacheShape::format(int64_t layer) const {
  return {ceil_div(kv(layer).head_dim, kBlock) * kBlock, layers_[layer].bits};
}

int64_t CacheShape::tile_offset(int64_t layer, int64_t head) const {
  return offsets_[layer] + head * tile_bytes(format(layer));
}

float round_to_length(const float* x, int64_t count, int16_t* codes) {
  const float length = length_of(x, count);
  round_all(x, count, length, kCodeLength, codes);
  return length / kCodeLength;
}

void Slot::write(const float* key, const float* value) const {
  const int64_t count = head_dim;
  int16_t key_codes[kMaxHeadDim], value_codes[kMaxHeadDim];
  for (int64_t i = count; i < format.width; ++i) key_codes[i] = value_codes[i] = 0;
  if (format.bits == 16) {
    key_scale(*this) = round_key(key, count, key_codes);
  } else {
    const float largest = largest_magnitude(key, count);
    round_all(key, count, largest, 127, key_codes);
    key_scale(*this) = largest / 127;
  }
  value_scale(*this) = largest_magnitude(value, count);
  round_all(value, count, value_scale(*this), largest_value_code(format.bits), value_codes);
  (format.bits == 16 ? write_codes<int16_t> : write_codes<int8_t>)(*this, key_codes, value_codes);
}

void Slot::read(float* key, float* value) const {
  (format.bits == 16 ? read_codes<int16_t> : read_codes<int8_t>)(*this, key_scale(*this), value_scale(*this), key,
                                                                 value);
}

Cache::Cache(std::vector<CacheLayer> layers)
    : shape_(std::move(layers)), pages_per_extent_(ceil_div(kExtentBytes, std::max<int64_t>(shape_.page_bytes(), 1))) {}

char* Cache::page(int64_t number) {
  const int64_t extent = number / pages_per_extent_;
  require(number >= 0 && extent < kMaxExtents, "a page's number is negative or too large");
  if (extent >= std::ssize(extents_)) extents_.resize(extent + 1);
  if (!extents_[extent]) {
    const int64_t bytes = std::max<int64_t>(pages_per_extent_ * shape_.page_bytes(), 1);
    void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
#if defined(MADV_HUGEPAGE)
    madvise(memory, bytes, MADV_HUGEPAGE);
#endif
    extents_[extent] = {static_cast<char*>(memory), Unmap{bytes}};
  }
  return extents_[extent].get() + number % pages_per_extent_ * shape_.page_bytes();
}

void Cache::Unmap::operator()(char* memory) const { munmap(memory, bytes); }

}  // namespace anyshard
