#include "context.h"

#include <algorithm>

namespace anyshard {

StepContext::StepContext(const KernelSet& kernel_set, const Model& model, const Batch& batch,
                         const AllGather& all_gather)
    : kernel_set(kernel_set), model(model), batch(batch), gatherer(all_gather) {
  for (const Rope& rope : model.ropes) rope_tables.emplace_back(kernel_set, rope, batch.positions);
}

void StepContext::project(std::span<const Linear> linears, const Rows& x, Rows& out) {
  out.resize(x.count(), outputs_of(linears));
  if (out.count() == 0) return;
  matmuls_.clear();
  float* first = out[0];
  for (const Linear& linear : linears) {
    if (linear.outputs() == 0) continue;  // its inputs would be rounded for nothing
    matmuls_.push_back({.weight = linear.weight,
                        .bias = nullptr,
                        .is_bfloat16 = false,
                        .x = x[0],
                        .m = x.count(),
                        .out = first,
                        .out_stride = out.width()});
    first += linear.outputs();
  }
  kernel_set.multiply(matmuls_);
  add_biases(linears, {}, out);
}

void StepContext::project_by_expert(std::span<const Linear> stacks, const Rows& x, std::span<const int64_t> rows,
                                    std::span<const int64_t> experts, Rows& out) {
  out.resize(std::ssize(rows), outputs_of(stacks));
  if (out.count() == 0) return;
  matmuls_.clear();
  float* first = out[0];
  for (const Linear& stack : stacks) {
    if (stack.outputs() == 0) continue;
    append_matmuls({stack.weight, stack.stored_panels, x[0], rows, experts, first, out.width()}, matmuls_);
    first += stack.outputs();
  }
  kernel_set.multiply(matmuls_);
  add_biases(stacks, experts, out);
}

void StepContext::add_biases(std::span<const Linear> linears, std::span<const int64_t> experts, const Rows& out) const {
  if (std::ranges::all_of(linears, [](const Linear& linear) { return linear.bias.empty(); })) return;
  for_each_row(kernel_set, out, [&](int64_t row) {
    float* own = out[row];
    for (const Linear& linear : linears) {
      linear.add_bias(own, experts.empty() ? 0 : experts[row]);
      own += linear.outputs();
    }
  });
}

}  // namespace anyshard
