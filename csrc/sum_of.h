#pragma once

#include <cstdint>

namespace anyshard {

// In 16 running sums, so that the compiler may vectorize it and still keep one order on every CPU.
template <class Sum = float, class Term>
Sum sum_of(int64_t count, Term term) {
  Sum sums[16] = {}, total = 0;
  int64_t i = 0;
  for (; i + 16 <= count; i += 16) {
    for (int lane = 0; lane < 16; ++lane) sums[lane] += term(i + lane);
  }
  for (; i < count; ++i) total += term(i);
  for (const Sum sum : sums) total += sum;
  return total;
}

}  // namespace anyshard
