// Float weights to scales and codes. Each lane is one channel and no lanes mix, so a channel gets the
// same codes on any CPU and beside any other channels.
#pragma once

#include "bfloat16.h"
#include "kernels/vectors.h"
#include "rotation.h"
#include "trellis.h"

namespace anyshard {
namespace {

void rotate_panel(const Rotation& r, int64_t panel) {
  const Format& f = r.format;
  for (int64_t first = 0; first < f.blocks; first += rotated_blocks(f)) {
    const int64_t blocks = least(rotated_blocks(f), f.blocks - first);
    float* group = r.weights + (panel * f.blocks + first) * kBlock * kPanel;
    for (int64_t block = 0; block < blocks; ++block) {
      const uint16_t* column_scales = r.column_scales + (first + block) * kBlock;
      for (int lane = 0; lane < kPanel; lane += kLanes) {
        float* weights = group + block * kBlock * kPanel + lane;
        Floats values[kBlock];
        for (int i = 0; i < kBlock; ++i) {
          const float divisor = static_cast<float>(blocks * kBlock) * from_bfloat16(column_scales[i]);
          values[i] = load<Floats>(weights + i * kPanel) / divisor;
        }
        rotate_across(values);
        for (int i = 0; i < kBlock; ++i) store(weights + i * kPanel, values[i]);
      }
    }
    rotate_blocks(group, blocks, kBlock * kPanel / kLanes);
  }
}

// Takes a byte for each code of a block.
ANYSHARD_INLINE inline void store_planes(const Words (&quads)[kQuads], int bits, uint32_t* out) {
  for (int width = 8, below = 0; width > 0; below += bits & width, width /= 2) {
    for (int word = 0; word < (bits & width); ++word) {
      Words fields{};
      for (int q = word; q < kQuads; q += width) {
        fields |= ((quads[q] >> below) & (((1u << width) - 1) * 0x01010101u)) << (q - word);
      }
      store(out + (below + word) * kPanel, fields);
    }
  }
}

// The search stretches the grid that just covers a group by up to kTrials steps each way.
constexpr int kTrials = 5;
// With zero points, it then moves the best grid this many times.
constexpr int kRefinements = 4;

struct UniformGrid {
  Floats scale, zero;
};

// Finds the grid with the least squared error for one group of each lane.
class GridSearch {
 public:
  GridSearch(const float* weights, int64_t count, int bits) : weights_(weights), count_(count), bits_(bits) {
    for (int64_t i = 0; i < count; ++i) {
      const Floats w = load<Floats>(weights + i * kPanel);
      low_ = w < low_ ? w : low_;
      high_ = w > high_ ? w : high_;
      sum_ += w;
    }
  }

  UniformGrid with_shared_zero() {
    // A shared zero point leaves one more level below it than above. The scale's sign gives that level
    // to the weight of largest magnitude.
    const Floats span = -low_ > high_ ? -low_ : -high_, zero = splat(shared_zero(bits_));
    best_ = {span / zero, zero};
    for (int trial = -kTrials; trial <= kTrials; ++trial) try_grid<false>((zero + stretch(trial)) / span, zero);
    // The grid that leaves that level out, on which ternary weights lie. Wider codes have tried it already.
    if (bits_ == 2 || bits_ == 3) try_grid<false>((zero - 1) / span, zero);
    return best_;
  }

  // It starts from the best grid with a shared zero, so it can be no worse.
  UniformGrid with_zero_point() {
    with_shared_zero();
    for (int trial = -kTrials; trial <= kTrials; ++trial) {
      const Floats inverse = (top() + stretch(trial)) / (high_ - low_);
      try_grid<true>(inverse, -low_ * inverse - stretch(trial) / 2);
    }
    for (int i = 0; i < kRefinements; ++i) try_grid<true>(1 / best_.scale, best_.zero);
    return best_;
  }

 private:
  float top() const { return static_cast<float>((1 << bits_) - 1); }

  float stretch(int trial) const {
    const float step = 0.2f * static_cast<float>(bits_ < 4 ? bits_ : 4) / 4 / (bits_ == 1 ? 2 : 1);
    return step * static_cast<float>(trial);
  }

  // Rounds the group to a grid, refits the grid to those codes by least squares, and keeps it if it is the best.
  template <bool MovesZero>
  void try_grid(Floats inverse, Floats zero) {
    const float size = static_cast<float>(count_);
    const Floats centre = MovesZero ? splat(top() / 2) : zero;
    Floats sum_q{}, sum_qq{}, sum_wq{};
    for (int64_t i = 0; i < count_; ++i) {
      const Floats w = load<Floats>(weights_ + i * kPanel);
      const Floats q = round_within(w * inverse + zero, Floats{}, splat(top())) - centre;
      if constexpr (MovesZero) sum_q += q;
      sum_qq += q * q;
      sum_wq += w * q;
    }
    const Floats covariance = MovesZero ? sum_wq - sum_ * sum_q / size : sum_wq;
    const Floats variance = MovesZero ? sum_qq - sum_q * sum_q / size : sum_qq;
    const Floats scale = covariance / variance;
    const Floats gain = MovesZero ? scale * covariance + sum_ * sum_ / size : scale * covariance;
    const Floats fitted_zero = MovesZero ? centre + (sum_q - sum_ / scale) / size : zero;
    // Equal weights leave the fit undetermined, and fp16 holds a far zero point too coarsely.
    const auto better = (gain > best_gain_) & (variance > 0.1f) & (magnitude(fitted_zero) < 2 * top());
    best_gain_ = better ? gain : best_gain_;
    best_ = {better ? scale : best_.scale, better ? fitted_zero : best_.zero};
  }

  const float* weights_;
  int64_t count_;
  int bits_;
  Floats low_{}, high_{}, sum_{};
  UniformGrid best_{};
  Floats best_gain_{};  // by how much the best grid's squared error is below the weights' sum of squares
};

void fit_trellis_panel(const Encoding& e, int64_t panel) {
  const Format& f = e.format;
  Trellis trellis(f);
  for (int64_t first = 0; first < f.blocks; first += kWideBlocks) {
    const int count = static_cast<int>(least(kWideBlocks, f.blocks - first)) * kBlock, quads = count / 4;
    for (int lane = 0; lane < kPanel; lane += kLanes) {
      const float* group = e.weights + (panel * f.k + first * kBlock) * kPanel + lane;
      Floats weights[kWideColumns];
      for (int i = 0; i < count; ++i) weights[i % 4 * quads + i / 4] = load<Floats>(group + i * kPanel);
      Words codes[kWideColumns];
      store(e.scales + (panel * group_count(f) + first / kWideBlocks) * kPanel + lane,
            trellis.fit(weights, count, codes));
      for (int64_t block = 0; block < count / kBlock; ++block) {
        Words bytes[kQuads] = {};
        for (int i = 0; i < kBlock; ++i) bytes[i / 4] |= codes[i % 4 * quads + block * kQuads + i / 4] << i % 4 * 8;
        store_planes(bytes, f.bits, e.codes + (panel * f.blocks + first + block) * f.bits * kPanel + lane);
      }
    }
  }
}

void fit_panel(const Encoding& e, int64_t panel) {
  const Format& f = e.format;
  if (f.levels == Levels::kTrellis) return fit_trellis_panel(e, panel);
  const int64_t width = f.group_blocks * kBlock;
  for (int64_t group = 0; group < group_count(f); ++group) {
    float* out = e.scales + (panel * group_count(f) + group) * group_stride(f);
    for (int lane = 0; lane < kPanel; lane += kLanes) {
      const float* weights = e.weights + (panel * f.k + group * width) * kPanel + lane;
      const int64_t count = least(width, f.k - group * width);
      GridSearch search(weights, count, f.bits);
      const UniformGrid grid = has_shared_zero(f) ? search.with_shared_zero() : search.with_zero_point();
      store(out + lane, grid.scale);
      if (!has_shared_zero(f)) store(out + kPanel + lane, grid.zero);
    }
  }
}

// code = round(weight / scale + zero), for scales that the caller has rounded to fp16.
void encode_panel(const Encoding& e, int64_t panel) {
  const Format& f = e.format;
  const Floats top = splat(static_cast<float>((1 << f.bits) - 1));
  for (int64_t block = 0; block < f.blocks; ++block) {
    const float* grid = e.scales + (panel * group_count(f) + block / f.group_blocks) * group_stride(f);
    for (int lane = 0; lane < kPanel; lane += kLanes) {
      const Floats scale = load<Floats>(grid + lane);
      const Floats zero = has_shared_zero(f) ? splat(shared_zero(f.bits)) : load<Floats>(grid + kPanel + lane);
      Words quads[kQuads] = {};
      for (int64_t i = 0; i < least(kBlock, f.k - block * kBlock); ++i) {
        const Floats w = load<Floats>(e.weights + (panel * f.k + block * kBlock + i) * kPanel + lane);
        quads[i / 4] |= (Words)to_ints(round_within(w / scale + zero, Floats{}, top)) << (i % 4 * 8);
      }
      store_planes(quads, f.bits, e.codes + (panel * f.blocks + block) * f.bits * kPanel + lane);
    }
  }
}

void pack_panel(const Packing& p, int64_t panel) {
  const Format& f = p.format;
  const int64_t channels = least(kPanel, f.n - panel * kPanel);
  uint32_t by_quad[kQuads][kPanel] = {};
  for (int64_t block = 0; block < f.blocks; ++block) {
    for (int64_t lane = 0; lane < channels; ++lane) {
      const uint32_t* given = p.quads + ((panel * kPanel + lane) * f.blocks + block) * kQuads;
      for (int q = 0; q < kQuads; ++q) by_quad[q][lane] = given[q];
    }
    for (int lane = 0; lane < kPanel; lane += kLanes) {
      Words quads[kQuads];
      for (int q = 0; q < kQuads; ++q) quads[q] = load<Words>(&by_quad[q][lane]);
      store_planes(quads, f.bits, p.codes + (panel * f.blocks + block) * f.bits * kPanel + lane);
    }
  }
}

}  // namespace
}  // namespace anyshard
