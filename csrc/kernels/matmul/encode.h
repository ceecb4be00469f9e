// Float weights to scales and codes. Each lane is one channel and no lanes mix, so a channel gets the
// same codes on any CPU and beside any other channels.
#pragma once

#include "kernels/vectors.h"

namespace anyshard {
namespace {

// The search stretches the grid that just covers a group by up to kTrials steps each way.
constexpr int kTrials = 5;

struct Grid {
  Floats scale, zero;
};

// Rounds the group to each trial grid, refits the grid to those codes by least squares, and keeps the
// one with the least squared error.
template <bool ZeroPoint>
Grid fit_group(const float* weights, int64_t count, int bits) {
  const Floats none{}, top = splat(static_cast<float>((1 << bits) - 1));
  const float size = static_cast<float>(count);
  Floats low{}, high{}, sum{};
  for (int64_t i = 0; i < count; ++i) {
    const Floats w = load<Floats>(weights + i * kPanel);
    low = w < low ? w : low;
    high = w > high ? w : high;
    sum += w;
  }
  // A shared zero point leaves one more level below it than above. The scale's sign gives that level
  // to the weight of largest magnitude.
  const Floats span = ZeroPoint ? high - low : (-low > high ? -low : -high);
  const Floats levels = ZeroPoint ? top : splat(shared_zero(bits));
  const float step = 0.2f * static_cast<float>(bits < 4 ? bits : 4) / 4 / (bits == 1 ? 2 : 1);

  Grid best{span / levels, ZeroPoint ? (span > 0 ? -low / span * top : none) : levels};
  Floats best_gain{};
  for (int trial = -kTrials; trial <= kTrials; ++trial) {
    const Floats stretch = splat(step * static_cast<float>(trial));
    const Floats inverse = (levels + stretch) / span;
    const Floats zero = ZeroPoint ? -low * inverse - stretch / 2 : levels;
    const Floats centre = ZeroPoint ? top / 2 : levels;
    Floats sum_q{}, sum_qq{}, sum_wq{};
    for (int64_t i = 0; i < count; ++i) {
      const Floats w = load<Floats>(weights + i * kPanel);
      const Floats q = round_within(w * inverse + zero, none, top) - centre;
      if constexpr (ZeroPoint) sum_q += q;
      sum_qq += q * q;
      sum_wq += w * q;
    }
    const Floats covariance = ZeroPoint ? sum_wq - sum * sum_q / size : sum_wq;
    const Floats variance = ZeroPoint ? sum_qq - sum_q * sum_q / size : sum_qq;
    const Floats scale = covariance / variance, gain = scale * covariance;
    const Floats fitted_zero = ZeroPoint ? centre + (sum_q - sum / scale) / size : levels;
    // Equal weights leave the fit undetermined, and fp16 holds a far zero point too coarsely.
    const auto better = (gain > best_gain) & (variance > 0.1f) & (magnitude(fitted_zero) < 2 * top);
    best_gain = better ? gain : best_gain;
    best = {better ? scale : best.scale, better ? fitted_zero : best.zero};
  }
  return best;
}

void fit_panel(const Encoding& e, int64_t panel) {
  const Format& f = e.format;
  const int64_t width = f.group_blocks * kBlock;
  for (int64_t group = 0; group < group_count(f); ++group) {
    float* out = e.scales + (panel * group_count(f) + group) * group_stride(f.zero_point);
    for (int lane = 0; lane < kPanel; lane += kLanes) {
      const float* weights = e.weights + (panel * f.k + group * width) * kPanel + lane;
      const int64_t count = least(width, f.k - group * width);
      const Grid grid = (f.zero_point ? fit_group<true> : fit_group<false>)(weights, count, f.bits);
      store(out + lane, grid.scale);
      if (f.zero_point) store(out + kPanel + lane, grid.zero);
    }
  }
}

// code = round(weight / scale + zero), for scales that the caller has rounded to fp16.
void encode_panel(const Encoding& e, int64_t panel) {
  const Format& f = e.format;
  const Floats top = splat(static_cast<float>((1 << f.bits) - 1));
  for (int64_t block = 0; block < f.blocks; ++block) {
    const float* grid = e.scales + (panel * group_count(f) + block / f.group_blocks) * group_stride(f.zero_point);
    for (int lane = 0; lane < kPanel; lane += kLanes) {
      const Floats scale = load<Floats>(grid + lane);
      const Floats zero = f.zero_point ? load<Floats>(grid + kPanel + lane) : splat(shared_zero(f.bits));
      Words quads[kQuads] = {};
      for (int64_t i = 0; i < least(kBlock, f.k - block * kBlock); ++i) {
        const Floats w = load<Floats>(e.weights + (panel * f.k + block * kBlock + i) * kPanel + lane);
        quads[i / 4] |= (Words)to_ints(round_within(w / scale + zero, Floats{}, top)) << (i % 4 * 8);
      }
      uint32_t* out = e.codes + (panel * f.blocks + block) * f.bits * kPanel + lane;
      for (int width = 8, below = 0; width > 0; below += f.bits & width, width /= 2) {
        for (int word = 0; word < (f.bits & width); ++word) {
          Words fields{};
          for (int q = word; q < kQuads; q += width) {
            fields |= ((quads[q] >> below) & (((1u << width) - 1) * 0x01010101u)) << (q - word);
          }
          store(out + (below + word) * kPanel, fields);
        }
      }
    }
  }
}

}  // namespace
}  // namespace anyshard
