// A matrix of activations, whose memory serves each block of a step in turn.
#pragma once

#include <cstdint>

#include "checks.h"
#include "kernels/kernel_set.h"
#include "scratch.h"

namespace anyshard {

template <class Value>
class Matrix {
 public:
  // The values are then undefined, unless the matrix has only lost rows.
  void resize(int64_t count, int64_t width) {
    const int64_t bytes = checked_product({count, width, sizeof(Value)});
    if (!values_ || bytes > values_.get_deleter().bytes) values_ = take_scratch(bytes);
    count_ = count, width_ = width;
  }

  int64_t count() const { return count_; }
  int64_t width() const { return width_; }
  Value* operator[](int64_t row) const { return static_cast<Value*>(values_.get()) + row * width_; }

 private:
  ScratchMemory values_;
  int64_t count_ = 0, width_ = 0;
};

using Rows = Matrix<float>;

// How many tasks of a few operations on each of `width` values are worth handing to another thread.
inline int64_t row_batch(int64_t width) { return ceil_div(8192, width + 1); }

template <class Task>
void for_each_row(const KernelSet& kernel_set, const Rows& rows, const Task& task) {
  kernel_set.run(rows.count(), row_batch(rows.width()), task);
}

}  // namespace anyshard
