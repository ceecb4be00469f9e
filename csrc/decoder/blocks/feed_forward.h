// What an MLP and an MoE share: up_proj, the activation and down_proj.
#pragma once

#include "decoder/context.h"

namespace anyshard {

// Where up_proj gives each feature's gate: nowhere, in the first half of a row, or just before the feature.
enum class Gates { kNone, kHalves, kPairs };

struct FeedForward {
  Projection up_proj;
  Linear down_proj;
  Counts inner;  // the inputs of down_proj
  Activation activation;
  Gates gates;

  explicit FeedForward(Fields& fields)
      : up_proj(fields.required<Projection>("up_proj")),
        down_proj(fields.required<Linear>("down_proj")),
        inner(fields.required<Counts>("inner")),
        activation{
            fields.choice<ActivationFunction>("activation", {{"silu", ActivationFunction::kSilu},
                                                             {"gelu_tanh", ActivationFunction::kGeluTanh},
                                                             {"clamped_swiglu", ActivationFunction::kClampedSwiglu}}),
            fields.optional<float>("slope").value_or(1), fields.optional<float>("limit").value_or(0)},
        gates(fields.choice<Gates>("gates",
                                   {{"none", Gates::kNone}, {"halves", Gates::kHalves}, {"pairs", Gates::kPairs}})) {}

  void check(const Model& model, int64_t stacked) const {
    for (const Linear& linear : up_proj) check_linear(linear, model.hidden_size(), stacked);
    check_last_linear(model, down_proj, inner, stacked);
    require(outputs_of(up_proj) == inner[model.rank] * (gates == Gates::kNone ? 1 : 2),
            "the MLP's layers disagree on its width");
  }

  // From this rank's outputs of up_proj in `step.wide` to all inputs of down_proj in `step.inner`.
  void activate(StepContext& step) const {
    const int64_t width = inner[step.model.rank];
    step.inner.resize(step.wide.count(), width);
    for_each_row(step.kernel_set, step.wide, [&](int64_t row) {
      float *x = step.wide[row], *factors = gates == Gates::kHalves ? x + width : nullptr;
      if (gates == Gates::kPairs) {
        factors = step.inner[row];
        for (int64_t i = 0; i < width; ++i) {
          factors[i] = x[2 * i + 1];
          x[i] = x[2 * i];
        }
      }
      step.kernel_set.kernels->activate(activation, x, factors, step.inner[row], width);
    });
    step.gatherer.gather_columns(step.inner, inner);
  }
};

}  // namespace anyshard
