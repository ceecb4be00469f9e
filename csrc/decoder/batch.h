// The input of one step: new tokens of several sequences, end to end, with no padding.
#pragma once

#include <cstdint>
#include <vector>

#include "cache.h"

namespace anyshard {

// The new tokens of one sequence. A token's slot is its index in the sequence's pages. Tokens share words of a page,
// so no two segments of a step may write to the same one.
struct Segment {
  std::vector<char*> pages;
  std::vector<uint64_t> unmasked;  // a bit for each slot of each page, or none if no token is masked
  int64_t first_slot;
  int64_t count;
  int64_t outputs;  // how many of the last tokens give a result
};

struct Batch {
  const CacheShape* cache;
  std::vector<Segment> segments;
  std::vector<int64_t> positions;
  std::vector<int64_t> tokens;  // none if there are embeddings
  const float* embeddings;      // or null. For a stage after the first, they are the residual stream.

  int64_t rows() const { return std::ssize(positions); }
};

}  // namespace anyshard
