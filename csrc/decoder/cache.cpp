#include "cache.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>
#include <utility>

#include "checks.h"

namespace anyshard {
namespace {

constexpr int64_t kExtentBytes = 64 << 20;
constexpr int64_t kMaxExtents = 1 << 20;

template <class Code>
void read_codes(const Slot& slot, float* key, float* value) {
  const TileFormat format = slot.format;
  const Code* keys = reinterpret_cast<const Code*>(slot.tile);
  const Code* values = reinterpret_cast<const Code*>(slot.tile + values_offset(format));
  // Dividing first gives the largest value back exactly, and so the same scale if it is written again.
  const float largest_code = largest_value_code(format.bits);
  for (int64_t i = 0; i < slot.head_dim; ++i) {
    key[i] = keys[key_index(format, slot.token, i)] * key_scale(slot);
    value[i] = values[value_index(slot.token, i)] / largest_code * value_scale(slot);
  }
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

void read_slot(const Slot& slot, float* key, float* value) {
  (slot.format.bits == 16 ? read_codes<int16_t> : read_codes<int8_t>)(slot, key, value);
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
