// The paged KV cache. A page has a tile (kernels/attention/format.h) for each layer and KV head.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "kernels/kernels.h"

namespace anyshard {

// What one block keeps of each token.
struct KvShape {
  int64_t heads, head_dim;

  bool operator==(const KvShape&) const = default;
};

struct CacheLayer {
  KvShape kv;
  int bits;
};

// Where the tiles lie in a page.
class CacheShape {
 public:
  // Throws unless the layers are possible.
  explicit CacheShape(std::vector<CacheLayer> layers);

  int64_t layers() const { return std::ssize(layers_); }
  const KvShape& kv(int64_t layer) const { return layers_[layer].kv; }
  TileFormat format(int64_t layer) const;
  int64_t tile_offset(int64_t layer, int64_t head) const;
  int64_t page_bytes() const { return offsets_.back(); }

 private:
  std::vector<CacheLayer> layers_;
  std::vector<int64_t> offsets_{0};  // of each layer, and after the last the size of a page
};

void read_slot(const Slot& slot, float* key, float* value);

// Owns the pages, which never move. One takes no memory until it is written.
class Cache {
 public:
  explicit Cache(std::vector<CacheLayer> layers);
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
