#include "gather.h"

#include <algorithm>

namespace anyshard {

// Each rank has `factor` times its count of floats.
void Gatherer::receive(const Rows& own, Counts counts, int64_t factor) {
  received_.resize(total_of(counts), factor);
  for (int64_t& count : counts) count *= factor;
  all_gather_(std::span(own[0], own[own.count()]), counts, std::span(received_[0], received_[received_.count()]));
}

void Gatherer::gather_columns(Rows& rows, const Counts& columns) {
  if (columns.size() == 1) return;
  const int64_t count = rows.count();
  receive(rows, columns, count);
  rows.resize(count, total_of(columns));
  for_each_row(kernel_set_, rows, [&](int64_t row) {
    int64_t start = 0;
    for (const int64_t width : columns) {
      std::copy_n(received_[start] + row * width, width, rows[row] + start);
      start += width;
    }
  });
}

void Gatherer::gather_rows(Rows& rows, const Counts& counts) {
  if (counts.size() == 1) return;
  receive(rows, counts, rows.width());
  std::swap(rows, received_);
}

}  // namespace anyshard
