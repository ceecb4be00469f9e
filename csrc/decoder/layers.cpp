#include "layers.h"

#include <algorithm>
#include <numeric>

#include "checks.h"

namespace anyshard {

int64_t total_of(const Counts& counts) { return start_of(counts, std::ssize(counts)); }

int64_t start_of(const Counts& counts, int64_t rank) {
  return std::accumulate(counts.begin(), counts.begin() + rank, int64_t{0});
}

void Linear::add_bias(float* row, int64_t index) const {
  // A stack has a piece for each expert.
  for (const auto& piece : stacked > 1 && !bias.empty() ? std::span(bias).subspan(index, 1) : std::span(bias)) {
    for (const float value : piece) *row++ += value;
  }
}

int64_t outputs_of(std::span<const Linear> projection) {
  int64_t total = 0;
  for (const Linear& linear : projection) total += linear.outputs();
  return total;
}

void check_counts(const Counts& counts, int64_t ranks) {
  require(std::ssize(counts) == ranks && std::ranges::all_of(counts, is_count) && is_count(total_of(counts)),
          "a split needs a number of features for each rank");
}

void check_linear(const Linear& linear, int64_t inputs, int64_t stacked) {
  require(linear.inputs() == inputs && is_count(linear.outputs()), "a linear layer does not fit its input");
  require(linear.stacked == stacked, "only an MoE has stacks, with one weight for each expert");
  int64_t biases = 0;
  for (const auto& piece : linear.bias) {
    require(stacked == 1 || std::ssize(piece) == linear.outputs(), "a bias does not fit its expert");
    biases += piece.size();
  }
  const bool has_pieces = stacked == 1 || std::ssize(linear.bias) == stacked;
  require(linear.bias.empty() || (has_pieces && biases == stacked * linear.outputs()), "a bias does not fit its layer");
}

void check_norm(const std::optional<Norm>& norm, int64_t width) {
  require(!norm || std::ssize(norm->weight) == width, "a norm has the wrong width");
}

}  // namespace anyshard
