// Rounds one group of columns in order, and moves each rounding error onto the columns still to come, as GPTQ does.
// Each lane is one channel.
#pragma once

#include "encode.h"

namespace anyshard {
namespace {

// The trial scales lie within this part of the scale that would be best with no feedback.
constexpr float kScaleRange = 0.15f;

// To the nearest float16, for values that are not too large for it.
ANYSHARD_INLINE inline Floats round_to_half(Floats x) {
  const Floats normal = (Floats)(((Words)x + 0x1000) & ~0x1fffu);
  const Floats subnormal = (x + 0.75f) - 0.75f;  // the floats near 0.75 are as far apart as the subnormal halves
  return magnitude(x) < 0x1p-14f ? subnormal : normal;
}

// Writes the rounded values for one scale, and returns their error. `at` is the place of the lanes' first column.
Floats round_with_feedback(const Feedback& p, int64_t at, Floats scale) {
  const int64_t count = p.format.k;
  const Floats zero = splat(shared_zero(p.format.bits)), top = splat(static_cast<float>((1 << p.format.bits) - 1));
  const Floats inverse = 1 / scale;
  float* values = p.rounded + at;
  for (int64_t i = 0; i < count; ++i) store(values + i * kPanel, load<Floats>(p.targets + at + i * kPanel));
  Floats loss{};
  for (int64_t i = 0; i < count; ++i) {
    const Floats target = load<Floats>(values + i * kPanel);
    const Floats value = (round_within(target * inverse + zero, Floats{}, top) - zero) * scale;
    store(values + i * kPanel, value);
    loss += (target - value) * (target - value) * p.costs[i];
    const Floats error = load<Floats>(p.weights + at + i * kPanel) - value;
    const float* shares = p.shares + i * count;
    for (int64_t later = i + 1; later < count; ++later) {
      store(values + later * kPanel, load<Floats>(values + later * kPanel) + error * shares[later]);
    }
  }
  return loss;
}

// The errors depend on the feedback, so each trial scale is judged by rounding the whole group with it.
void feed_back_panel(const Feedback& p, int64_t panel) {
  for (int lane = 0; lane < kPanel; lane += kLanes) {
    const int64_t at = panel * p.format.k * kPanel + lane;
    const Floats start = GridSearch(p.targets + at, p.format.k, p.format.bits).with_shared_zero().scale;
    Floats best = round_to_half(start), least_loss = splat(__builtin_inff());
    for (int trial = -p.trials; trial <= p.trials; ++trial) {
      const float stretch = trial ? kScaleRange * static_cast<float>(trial) / static_cast<float>(p.trials) : 0;
      const Floats scale = round_to_half(start * (1 + stretch)), loss = round_with_feedback(p, at, scale);
      best = loss < least_loss ? scale : best;
      least_loss = loss < least_loss ? loss : least_loss;
    }
    round_with_feedback(p, at, best);
    store(p.scales + panel * kPanel + lane, best);
  }
}

}  // namespace
}  // namespace anyshard
