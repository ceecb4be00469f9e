// The decoder's only collective.
#pragma once

#include <functional>
#include <span>

#include "layers.h"
#include "rows.h"

namespace anyshard {

// Takes this rank's floats and how many each rank has, and stores all of them end to end.
using AllGather = std::function<void(std::span<const float> own, const Counts& counts, std::span<float> all)>;

class Gatherer {
 public:
  Gatherer(const KernelSet& kernel_set, const AllGather& all_gather)
      : kernel_set_(kernel_set), all_gather_(all_gather) {}

  // Replaces this rank's columns by all ranks'.
  void gather_columns(Rows& rows, const Counts& columns);
  // Replaces this rank's rows by all ranks', end to end.
  void gather_rows(Rows& rows, const Counts& counts);

 private:
  void receive(const Rows& own, Counts counts, int64_t factor);

  const KernelSet& kernel_set_;
  const AllGather& all_gather_;
  Rows received_;
};

}  // namespace anyshard
