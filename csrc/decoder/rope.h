// Rotary position embeddings.
#pragma once

#include <span>
#include <vector>

#include "rows.h"

namespace anyshard {

// Rotates the two halves of the first `2 * frequencies.size()` features of a head.
struct Rope {
  std::span<const float> frequencies;
  float scale;
};

// The cosines and sines of one RoPE for each token of a step, which all blocks share.
class RopeTable {
 public:
  RopeTable(const KernelSet& kernel_set, const Rope& rope, std::span<const int64_t> positions);

  void rotate(const Kernels& kernels, int64_t row, float* head) const;

 private:
  Rows table_;  // in each row the cosines, then the sines
};

}  // namespace anyshard
