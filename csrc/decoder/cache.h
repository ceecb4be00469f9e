// The paged cache of keys and values. A page has a tile (kernels/attention/format.h) for each layer and KV head.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "kernels/kernels.h"

namespace anyshard {

struct CacheShape {
  int64_t layers, kv_heads, head_dim;
  int bits;
  std::vector<int64_t> wide_layers = {};  // in ascending order: those that have 16 bits in any case

  TileFormat format(int64_t layer) const;
  int64_t tile_offset(int64_t layer, int64_t head) const;
  int64_t page_bytes() const { return tile_offset(layers, 0); }
};

// Scales a vector to the length kCodeLength, and rounds it. Returns what one code stands for.
float round_to_length(const float* x, int64_t count, int16_t* codes);

// One token's place in a tile.
struct Slot {
  int64_t head_dim;
  TileFormat format;
  char* tile;
  int64_t token;

  void write(const float* key, const float* value) const;
  void read(float* key, float* value) const;
};

// Owns the pages, which never move. One takes no memory until it is written.
class Cache {
 public:
  // Throws unless the shape is possible.
  explicit Cache(const CacheShape& shape);
  Cache(const Cache&) = delete;

  const CacheShape& shape() const { return shape_; }
  // Any number will do, up to a limit that no machine's memory reaches. Only one thread may call it at a time.
  char* page(int64_t number);

 private:
  struct Unmap {
    int64_t bytes;
    void operator()(char* memory) const;
  };

  CacheShape shape_;
  int64_t pages_per_extent_;
  std::vector<std::unique_ptr<char, Unmap>> extents_;
};

}  // namespace anyshard
