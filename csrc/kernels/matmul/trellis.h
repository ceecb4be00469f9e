// Finds a group's best sequence of trellis codes, by Viterbi's algorithm. Each lane is one channel.
//
// A state is whether each of the last two codes is odd, with the later one in bit 0. That one says whether the table
// is mirrored. The way from one state to the next allows the even entries of the table or the odd ones, so the levels
// fall into four subsets, and a step takes the nearest level in its subset.
#pragma once

#include "packed.h"

namespace anyshard {
namespace {

constexpr int kWideColumns = kWideBlocks * kBlock;
constexpr int kStates = 4;

class Trellis {
 public:
  explicit Trellis(const Format& f) : table_(f), bits_(f.bits) {
    for (int subset = 0; subset < 4; ++subset) {
      const auto level = [&](int index) { return f.table[index] ^ (subset & 2 ? kMirror : 0); };
      for (int cell = 0; cell < kCells; ++cell) {
        const auto distance = [&](int index) {
          return __builtin_abs(4 * static_cast<int>(level(index)) - 2 * cell - 1);
        };
        int best = subset & 1;
        for (int index = best + 2; index < 1 << f.bits; index += 2)
          best = distance(index) < distance(best) ? index : best;
        nearest_[cell] |= best << 8 * subset;
      }
    }
  }

  // The scale at which the table suits values of this sum of squares.
  Floats usual_scale(Floats squares, int count) const {
    // In levels, of the Gaussians that the tables in spec/schemes.py are fitted to.
    const float deviations[] = {16.8f, 12.8f, 10.9f, 9.5f};
    for (int lane = 0; lane < kLanes; ++lane)
      squares[lane] = __builtin_sqrtf(squares[lane] / static_cast<float>(count));
    return squares / deviations[bits_ - 2];
  }

  // Writes the codes of a sequence, and returns their scale. Each scale that is tried gives other codes, and the best
  // of a few has up to a sixth less error than the first.
  Floats fit(const Floats* weights, int count, Words* codes) {
    Floats squares{};
    for (int t = 0; t < count; ++t) squares += weights[t] * weights[t], codes[t] = Words{};
    const Floats usual = usual_scale(squares, count);
    Floats best_scale = squares * 0, best_gain{};  // which is NaN if a square was too large
    const int trials = 2 * (bits_ - 1);            // finer levels gain more from each
    for (int trial = 1 - trials; trial < trials; trial += 2) {
      const Floats inverse = (1 + kTrialStep / 2 * static_cast<float>(trial)) / usual;
      Words own[kWideColumns];
      Floats levels[kWideColumns], products{}, level_squares{};
      search(weights, count, inverse, own, levels);
      for (int t = 0; t < count; ++t) products += weights[t] * levels[t], level_squares += levels[t] * levels[t];
      const Floats scale = products / level_squares, gain = scale * products;
      const auto is_better = gain > best_gain;
      for (int t = 0; t < count; ++t) codes[t] = is_better ? own[t] : codes[t];
      best_scale = is_better ? scale : best_scale, best_gain = is_better ? gain : best_gain;
    }
    return best_scale;
  }

  // The nearest entry and level of each subset, a byte each, for a value in units of the scale.
  struct Nearest {
    Words entries, levels;

    ANYSHARD_INLINE Words entry(int subset) const { return entries >> 8 * subset & 0xff; }
    ANYSHARD_INLINE Floats level(int subset) const { return to_floats((Ints)(levels >> 8 * subset & 0xff)) - kZero; }
  };

  ANYSHARD_INLINE Nearest nearest(Floats value) const {
    uint32_t found[kLanes];
    store(found, cell_of(value));
    for (uint32_t& each : found) each = nearest_[each];
    return with_levels(load<Words>(found));
  }

  // The subset on the way to a state, from the one whose earlier bit is `earlier`.
  static constexpr int subset_to(int state, int earlier) { return (state & 2) | ((state & 1) ^ earlier); }
  static constexpr int state_before(int state, int earlier) { return state >> 1 | earlier << 1; }

  // Notes the best way to each state after step t.
  ANYSHARD_INLINE void record(int t, const Words (&entries)[kStates]) {
    ways_[t] = entries[0] | entries[1] << 8 | entries[2] << 16 | entries[3] << 24;
  }

  // Follows the ways back from the best state, and returns its loss. The levels have the zero taken off.
  Floats trace(const Floats (&losses)[kStates], int count, Words* codes, Floats* levels) const {
    Floats least_loss = losses[0];
    Words state{};
    for (uint32_t s = 1; s < kStates; ++s) {
      state = losses[s] < least_loss ? Words{} + s : state;
      least_loss = losses[s] < least_loss ? losses[s] : least_loss;
    }
    for (int t = count - 1; t >= 0; --t) {
      const Words entry = codes[t] = ways_[t] >> (state << 3) & 0xff;
      levels[t] = to_floats((Ints)((table_.levels(entry) & 0xff) ^ (-(state >> 1) & kMirror))) - kZero;
      state = state >> 1 | ((state ^ entry) & 1) << 1;
    }
    for (int t = 2; t < count; ++t) codes[t] ^= codes[t - 2] & 15;
    return least_loss;
  }

 private:
  static constexpr float kZero = shared_zero(kTrellisLevelBits);
  static constexpr float kTrialStep = 0.06f;
  static constexpr int kCells = 2 << kTrellisLevelBits;  // half a level each, so that no cell has two nearest levels

  ANYSHARD_INLINE static Ints cell_of(Floats value) {
    const Floats cell = kLarger(value * 2 + 2 * kZero, Floats{});  // NaN gives 0
    return to_ints(cell < kCells - 1 ? cell : splat(kCells - 1));
  }

  ANYSHARD_INLINE Nearest with_levels(Words entries) const {
    return {entries, table_.levels(entries) ^ kMirror * 0x01010000u};
  }

  void search(const Floats* weights, int count, Floats inverse, Words* codes, Floats* levels) {
    uint32_t found[kWideColumns * kLanes];
    for (int t = 0; t < count; ++t) store(found + t * kLanes, cell_of(weights[t] * inverse));
    for (int i = 0; i < count * kLanes; ++i) found[i] = nearest_[found[i]];
    Floats losses[kStates] = {{}, splat(kInfinity), splat(kInfinity), splat(kInfinity)};
    for (int t = 0; t < count; ++t) {
      const Nearest near = with_levels(load<Words>(found + t * kLanes));
      const Floats value = weights[t] * inverse;
      Floats errors[4], next[kStates];
      Words entries[kStates];
      for (int subset = 0; subset < 4; ++subset)
        errors[subset] = (value - near.level(subset)) * (value - near.level(subset));
      for (int s = 0; s < kStates; ++s) {
        const Floats first = losses[state_before(s, 0)] + errors[subset_to(s, 0)];
        const Floats second = losses[state_before(s, 1)] + errors[subset_to(s, 1)];
        next[s] = second < first ? second : first;
        entries[s] = second < first ? near.entry(subset_to(s, 1)) : near.entry(subset_to(s, 0));
      }
      record(t, entries);
      for (int s = 0; s < kStates; ++s) losses[s] = next[s];
    }
    trace(losses, count, codes, levels);
  }

  const Table table_;
  const int bits_;
  uint32_t nearest_[kCells] = {};
  Words ways_[kWideColumns];  // a byte for each state: the table's entry, whose lowest bit also tells the state before
};

}  // namespace
}  // namespace anyshard
