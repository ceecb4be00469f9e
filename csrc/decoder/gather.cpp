#include "gather.h"

#include <algorithm>

namespace anyshard {

// Each rank has `factor` times its count of floats, which `receive` puts into `received_`.
void Gatherer::exchange(Rows& rows, Counts counts, int64_t factor, const Receive& receive) {
  for (int64_t& count : counts) count *= factor;
  all_gather_(std::span(rows[0], rows[rows.count()]), counts, receive);
  std::swap(rows, received_);
}

void Gatherer::gather_columns(Rows& rows, const Counts& columns) {
  if (columns.size() == 1) return;
  received_.resize(rows.count(), total_of(columns));
  exchange(rows, columns, rows.count(), [&](int64_t rank, int64_t first, std::span<const float> values) {
    const int64_t start = start_of(columns, rank), width = columns[rank];
    for (int64_t done = 0, run; done < std::ssize(values); done += run) {
      const int64_t row = (first + done) / width, column = (first + done) % width;
      run = std::min(width - column, std::ssize(values) - done);
      std::copy_n(&values[done], run, received_[row] + start + column);
    }
  });
}

void Gatherer::gather_rows(Rows& rows, const Counts& counts) {
  if (counts.size() == 1) return;
  received_.resize(total_of(counts), rows.width());
  exchange(rows, counts, rows.width(), [&](int64_t rank, int64_t first, std::span<const float> values) {
    std::ranges::copy(values, received_[start_of(counts, rank)] + first);
  });
}

}  // namespace anyshard
