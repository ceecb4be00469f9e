// This rank's rows of a table of token or position embeddings.
#pragma once

#include <variant>

#include "layers.h"

namespace anyshard {

struct HalfTable {
  std::span<const uint16_t> bits;
  bool is_bfloat16;  // else fp16
};

struct Embedding {
  std::variant<std::span<const float>, HalfTable, PackedWeight> table;
  Counts rows;  // a single count if every rank has the whole table
  float scale;

  // Throws unless the table has this rank's rows.
  void check(int64_t rank, int64_t ranks, int64_t width) const;
  void read_row(const Kernels& kernels, int64_t own_row, int64_t width, float* out) const;
};

}  // namespace anyshard
