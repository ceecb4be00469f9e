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

// Each way of rounding writes the values and the codes for one scale, and returns their loss. `at` is the place of the
// lanes' first column.
struct UniformFeedback {
  const Feedback& p;

  Floats usual_scale(int64_t at) const {
    return GridSearch(p.targets + at, p.format.k, p.format.bits).with_shared_zero().scale;
  }

  Floats round(int64_t at, Floats scale) const {
    const int64_t count = p.format.k;
    const Floats zero = splat(shared_zero(p.format.bits)), top = splat(static_cast<float>((1 << p.format.bits) - 1));
    const Floats inverse = 1 / scale;
    float* values = p.rounded + at;
    for (int64_t i = 0; i < count; ++i) store(values + i * kPanel, load<Floats>(p.targets + at + i * kPanel));
    Floats loss{};
    for (int64_t i = 0; i < count; ++i) {
      const Floats target = load<Floats>(values + i * kPanel);
      const Floats code = round_within(target * inverse + zero, Floats{}, top), value = (code - zero) * scale;
      store(values + i * kPanel, value);
      store(p.codes + at + i * kPanel, to_ints(code));
      loss += (target - value) * (target - value) * p.costs[i];
      const Floats error = load<Floats>(p.weights + at + i * kPanel) - value;
      const float* shares = p.shares + i * count;
      for (int64_t later = i + 1; later < count; ++later) {
        store(values + later * kPanel, load<Floats>(values + later * kPanel) + error * shares[later]);
      }
    }
    return loss;
  }
};

// A code is not settled until the group ends, so neither is its error. The best way to each state therefore carries
// targets of its own, which have taken on that way's errors. Receivers call this per-survivor processing.
struct TrellisFeedback {
  const Feedback& p;
  Trellis trellis{p.format};

  Floats usual_scale(int64_t at) const {
    Floats squares{};
    for (int64_t t = 0; t < p.format.k; ++t) {
      const Floats target = load<Floats>(p.targets + at + t * kPanel);
      squares += target * target;
    }
    return trellis.usual_scale(squares, static_cast<int>(p.format.k));
  }

  Floats round(int64_t at, Floats scale) {
    const int count = static_cast<int>(p.format.k);
    const Floats inverse = 1 / scale;
    Floats targets[kWideColumns][kStates];
    for (int t = 0; t < count; ++t) {
      for (Floats& each : targets[t]) each = load<Floats>(p.targets + at + t * kPanel);
    }
    Floats losses[kStates] = {{}, splat(kInfinity), splat(kInfinity), splat(kInfinity)};
    for (int t = 0; t < count; ++t) {
      Trellis::Nearest nearest[kStates];
      for (int s = 0; s < kStates; ++s) nearest[s] = trellis.nearest(targets[t][s] * inverse);
      Floats next[kStates], errors[kStates];
      Words entries[kStates];
      Ints takes_second[kStates];
      ANYSHARD_UNROLL
      for (int s = 0; s < kStates; ++s) {
        Floats values[2], sums[2];
        Words own[2];
        for (int earlier = 0; earlier < 2; ++earlier) {
          const int before = Trellis::state_before(s, earlier), subset = Trellis::subset_to(s, earlier);
          values[earlier] = nearest[before].level(subset) * scale, own[earlier] = nearest[before].entry(subset);
          const Floats miss = targets[t][before] - values[earlier];
          sums[earlier] = losses[before] + miss * miss * p.costs[t];
        }
        takes_second[s] = sums[1] < sums[0];
        next[s] = takes_second[s] ? sums[1] : sums[0], entries[s] = takes_second[s] ? own[1] : own[0];
        errors[s] = load<Floats>(p.weights + at + t * kPanel) - (takes_second[s] ? values[1] : values[0]);
      }
      trellis.record(t, entries);
      for (int s = 0; s < kStates; ++s) losses[s] = next[s];
      const float* shares = p.shares + t * count;
      for (int later = t + 1; later < count; ++later) {
        const Floats old[] = {targets[later][0], targets[later][1], targets[later][2], targets[later][3]};
        const float share = shares[later];
        ANYSHARD_UNROLL
        for (int s = 0; s < kStates; ++s) {
          const Floats kept = takes_second[s] < 0 ? old[Trellis::state_before(s, 1)] : old[Trellis::state_before(s, 0)];
          targets[later][s] = kept + errors[s] * share;
        }
      }
    }
    Words codes[kWideColumns];
    Floats levels[kWideColumns];
    const Floats loss = trellis.trace(losses, count, codes, levels);
    for (int t = 0; t < count; ++t) {
      store(p.rounded + at + t * kPanel, levels[t] * scale);
      store(p.codes + at + t * kPanel, codes[t]);
    }
    return loss;
  }
};

// The errors depend on the feedback, so each trial scale is judged by rounding the whole group with it.
template <class Rounding>
void feed_back_with(Rounding rounding, int64_t panel) {
  const Feedback& p = rounding.p;
  for (int lane = 0; lane < kPanel; lane += kLanes) {
    const int64_t at = panel * p.format.k * kPanel + lane;
    const Floats start = rounding.usual_scale(at);
    Floats best = round_to_half(start), least_loss = splat(kInfinity);
    for (int trial = -p.trials; trial <= p.trials; ++trial) {
      const float stretch = trial ? kScaleRange * static_cast<float>(trial) / static_cast<float>(p.trials) : 0;
      const Floats scale = round_to_half(start * (1 + stretch)), loss = rounding.round(at, scale);
      best = loss < least_loss ? scale : best;
      least_loss = loss < least_loss ? loss : least_loss;
    }
    rounding.round(at, best);
    store(p.scales + panel * kPanel + lane, best);
  }
}

void feed_back_panel(const Feedback& p, int64_t panel) {
  if (p.format.levels == Levels::kTrellis) return feed_back_with(TrellisFeedback{p}, panel);
  feed_back_with(UniformFeedback{p}, panel);
}

}  // namespace
}  // namespace anyshard
