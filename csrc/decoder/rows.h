// A matrix of activations, whose memory serves each block of a step in turn.
#pragma once

#include <cstdint>
#include <memory>

#include "checks.h"
#include "kernels/kernel_set.h"

namespace anyshard {

template <class Value>
class Matrix {
 public:
  // The values are then undefined, unless the matrix has only lost rows.
  void resize(int64_t count, int64_t width) {
    if (const int64_t size = checked_product({count, width}); size > capacity_ || !values_) {
      values_.reset(new Value[size]);
      capacity_ = size;
    }
    count_ = count, width_ = width;
  }

  int64_t count() const { return count_; }
  int64_t width() const { return width_; }
  Value* operator[](int64_t row) const { return values_.get() + row * width_; }

 private:
  std::unique_ptr<Value[]> values_;
  int64_t count_ = 0, width_ = 0, capacity_ = 0;
};

using Rows = Matrix<float>;

// How many tasks of a few operations on each of `width` values are worth handing to another thread.
inline int64_t row_batch(int64_t width) { return ceil_div(8192, width + 1); }

template <class Task>
void for_each_row(const KernelSet& kernel_set, const Rows& rows, const Task& task) {
  kernel_set.run(rows.count(), row_batch(rows.width()), task);
}

}  // namespace anyshard
