#include "rope.h"

#include <cmath>

namespace anyshard {

RopeTable::RopeTable(const KernelSet& kernel_set, const Rope& rope, std::span<const int64_t> positions) {
  const int64_t half = std::ssize(rope.frequencies);
  table_.resize(std::ssize(positions), 2 * half);
  kernel_set.run(table_.count(), 8, [&](int64_t row) {
    float* out = table_[row];
    for (int64_t i = 0; i < half; ++i) {
      // The angle is a float, as in transformers. The rest is in doubles, so that C libraries agree once it is rounded.
      const double angle = static_cast<float>(positions[row]) * rope.frequencies[i];
      out[i] = std::cos(angle) * rope.scale;
      out[half + i] = std::sin(angle) * rope.scale;
    }
  });
}

void RopeTable::rotate(const Kernels& kernels, int64_t row, float* head) const {
  const int64_t half = table_.width() / 2;
  kernels.apply_rope(table_[row], table_[row] + half, half, head);
}

}  // namespace anyshard
