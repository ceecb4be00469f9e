// The decoder's only collective.
#pragma once

#include <functional>
#include <span>

#include "layers.h"
#include "rows.h"

namespace anyshard {

// Takes some of a rank's floats, from its `first` on. They last only for the call.
using Receive = std::function<void(int64_t rank, int64_t first, std::span<const float> values)>;
// Takes this rank's floats and how many each rank has, and gives all of them to `receive`, each once.
using AllGather = std::function<void(std::span<const float> own, const Counts& counts, const Receive& receive)>;

class Gatherer {
 public:
  explicit Gatherer(const AllGather& all_gather) : all_gather_(all_gather) {}

  // Replaces this rank's columns by all ranks'.
  void gather_columns(Rows& rows, const Counts& columns);
  // Replaces this rank's rows by all ranks', end to end.
  void gather_rows(Rows& rows, const Counts& counts);

 private:
  void exchange(Rows& rows, Counts counts, int64_t factor, const Receive& receive);

  const AllGather& all_gather_;
  Rows received_;
};

}  // namespace anyshard
