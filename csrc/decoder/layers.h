// The norms and linear layers that blocks are made of, as one rank holds them.
//
// Every linear layer is divided by its outputs, so each number is computed by one rank, from whole inputs. No sum
// crosses ranks, and the bits cannot depend on the split.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "kernels/kernels.h"

namespace anyshard {

// How many features each rank has of a vector, in order.
using Counts = std::vector<int64_t>;

int64_t total_of(const Counts& counts);
// The index of a rank's first feature.
int64_t start_of(const Counts& counts, int64_t rank);

// This rank's output channels of a linear layer, or of each in a stack of experts.
struct Linear {
  PackedWeight weight;  // of a stack, the first
  // None at all, or pieces that together have a value for each output. A stack has one whole piece for each weight.
  std::vector<std::span<const float>> bias;
  int64_t stacked;        // how many weights there are
  int64_t stored_panels;  // from one weight to the next, with other ranks' channels if they are stored too

  int64_t inputs() const { return weight.format.k; }
  int64_t outputs() const { return weight.format.n; }
  // Adds the bias of one of the weights to a row of outputs.
  void add_bias(float* row, int64_t index) const;
};

// Linear layers that read one input. Their outputs lie end to end in each row.
using Projection = std::vector<Linear>;

int64_t outputs_of(std::span<const Linear> projection);

// Far more than any model has, and few enough that no sum or product of two overflows.
constexpr int64_t kMaxFeatures = int64_t{1} << 27;

inline bool is_count(int64_t value) { return 0 <= value && value <= kMaxFeatures; }

// Each throws unless its part has these sizes.
void check_counts(const Counts& counts, int64_t ranks);
void check_linear(const Linear& linear, int64_t inputs, int64_t stacked);
void check_norm(const std::optional<Norm>& norm, int64_t width);

}  // namespace anyshard
