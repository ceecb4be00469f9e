// Checks of sizes that come from outside. Their exceptions reach Python as ValueError.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <stdexcept>

namespace anyshard {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Sizes stay far enough below the limit of int64_t that a few of them can be added, or counted in bytes.
constexpr int64_t kMaxSize = int64_t{1} << 56;

inline bool is_size(int64_t value) { return 0 <= value && value <= kMaxSize; }

inline int64_t checked_product(std::initializer_list<int64_t> factors) {
  int64_t product = 1;
  for (const int64_t factor : factors) {
    require(factor >= 0 && !__builtin_mul_overflow(product, factor, &product) && is_size(product),
            "a size is negative or too large");
  }
  return product;
}

}  // namespace anyshard
