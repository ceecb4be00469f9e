#pragma once

#include <cstdint>

namespace anyshard {

// In several running sums, so that the compiler may vectorize it.
template <class Term>
float sum_of(int64_t count, Term term) {
  float sums[16] = {}, total = 0;
  int64_t i = 0;
  for (; i + 16 <= count; i += 16) {
    for (int lane = 0; lane < 16; ++lane) sums[lane] += term(i + lane);
  }
  for (; i < count; ++i) total += term(i);
  for (const float sum : sums) total += sum;
  return total;
}

}  // namespace anyshard
