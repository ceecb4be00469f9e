#include "check_forms.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdio>
#include <random>

using namespace anyshard;

namespace {

// Whole random numbers alone, so that the values are the same on every CPU.
float draw(std::mt19937& random) { return static_cast<float>(static_cast<int>(random() % 2001) - 1000) / 256; }

double from_half(uint16_t half) {
  return std::ldexp(1024 + (half & 1023), (half >> 10 & 31) - 25) * (half >> 15 ? -1 : 1);
}

// A weight of random codes and scales, which reads them one at a time, as format.h describes them.
struct RandomWeight {
  Format f;
  std::vector<uint32_t> codes;
  std::vector<uint16_t> scales;

  RandomWeight(const Form& form, int64_t n, int64_t k, std::mt19937& random) {
    std::vector<uint8_t> table(form.levels == Levels::kCodes ? 0 : 1 << form.bits);
    for (uint8_t& level : table) level = random() % (1 << form.level_bits);
    f = make_format(n, k, 0, form, has_factors(form) ? kFactorBlocks : rotated_blocks(form), table);
    codes.resize(code_count(f)), scales.resize(scale_count(f));
    for (uint32_t& word : codes) word = random();
    for (size_t i = 0; i < scales.size(); ++i) {
      const bool is_float = static_cast<int>(i % group_stride(f)) < half_floats(f) * kPanel;
      scales[i] = is_float ? (random() & 0x83ff) | 12 << 10 : random();
    }
  }

  int code(int64_t channel, int64_t column) const { return code_at(f, codes.data(), channel, column); }

  int level(int64_t channel, int64_t column) const {
    if (f.levels != Levels::kTrellis)
      return f.levels == Levels::kTable ? f.table[code(channel, column)] : code(channel, column);
    const int64_t first = column / 128 * 128, quads = least(128, f.blocks * kBlock - first) / 4;
    const auto earlier = [&](int64_t steps) {
      const int64_t t = column % 4 * quads + (column - first) / 4 - steps;
      return t < 0 ? 0 : code(channel, first + t % quads * 4 + t / quads);
    };
    const int entry = f.table[earlier(0) ^ earlier(2) % 16];
    return earlier(1) % 2 ? 63 - entry : entry;
  }

  // Also the sum of the sizes of what makes it up.
  std::pair<double, double> value(int64_t channel, int64_t column) const {
    const int span = kBlock / spans_in_block(f);
    const int64_t group = has_factors(f) ? column / 256 : column / (span * f.group_blocks);
    const uint16_t* fields = &scales[(channel / kPanel * group_count(f) + group) * group_stride(f) + channel % kPanel];
    const auto factor = [&](int which) {
      if (!has_factors(f)) return 1;
      const int bit = (column % 256 / span * half_floats(f) + which) * factor_bits(f);
      const int found = fields[(half_floats(f) + bit / 16) * kPanel] >> bit % 16 & ((1 << factor_bits(f)) - 1);
      return f.grid == Grid::kFactors ? static_cast<int8_t>(found) : found;
    };
    const double scale = from_half(fields[0]) * factor(0), term = scale * level(channel, column);
    const double taken = has_shared_zero(f)           ? scale * shared_zero(f.level_bits)
                         : f.grid == Grid::kZeroPoint ? scale * from_half(fields[kPanel])
                                                      : from_half(fields[kPanel]) * factor(1);
    return {term - taken, std::abs(term) + std::abs(taken)};
  }
};

void add_to(uint64_t& digest, std::span<const float> values) {
  for (const float value : values) digest = digest * 0x100000001b3 + std::bit_cast<uint32_t>(value);
}

// Inputs that rounding leaves as they are, once they have been rotated: small whole numbers, and the largest code in
// each block.
std::vector<float> exact_inputs(const Format& f, int64_t m, std::vector<float>& rotated, std::mt19937& random) {
  rotated.resize(m * f.k);
  const int largest = is_bounded(f) ? kBoundedCode : 127;
  for (int64_t i = 0; i < m * f.k; ++i) {
    rotated[i] = i % 16 == 5 ? (random() % 2 ? largest : -largest) : static_cast<int>(random() % 31) - 15;
  }
  if (!is_wide(f)) return rotated;
  std::vector<float> x(m * f.k);
  for (int64_t i = 0; i < m * f.k; ++i) {
    const unsigned column = i % f.k % 128, size = least(128, f.k - i % f.k / 128 * 128);
    for (unsigned j = 0; j < size; ++j)
      x[i] += rotated[i - column + j] * (std::popcount(column & j) % 2 ? -1 : 1) / size;
  }
  return x;
}

bool form_is_right(const KernelSet& kernel_set, const Form& form, int64_t m, int64_t n, int64_t k, uint64_t& digest,
                   std::mt19937& random) {
  const RandomWeight weight(form, n, k, random);
  const std::vector<uint16_t> ones(k, 0x3f80);
  PackedWeight packed{weight.f, weight.codes.data(), weight.scales.data(), is_wide(form) ? ones.data() : nullptr};
  const int64_t stride = ceil_div(n, kPanel) * kPanel;
  std::vector<float> rotated, x = exact_inputs(weight.f, m, rotated, random), out(m * n), decoded(k * stride), row(k);
  kernel_set.multiply(Matmul{packed, nullptr, false, x.data(), m, out.data(), n});
  kernel_set.decode({packed, 0, weight.f.blocks, decoded.data(), stride});
  for (int64_t channel = 0; channel < n; ++channel) {
    std::vector<double> sums(m), reaches(m), by_row(m);
    kernel_set.kernels->dequantize_channel(packed, channel, row.data());
    for (int64_t column = 0; column < k; ++column) {
      const auto [value, reach] = weight.value(channel, column);
      if (!(std::abs(decoded[column * stride + channel] - value) <= 2e-7 * reach)) return false;
      for (int64_t i = 0; i < m; ++i) {
        sums[i] += value * rotated[i * k + column], reaches[i] += reach * std::abs(rotated[i * k + column]);
        by_row[i] += double{row[column]} * x[i * k + column];
      }
    }
    for (int64_t i = 0; i < m; ++i) {
      const double errors[] = {out[i * n + channel] - sums[i], by_row[i] - sums[i]};
      if (!std::ranges::all_of(errors, [&](double error) { return std::abs(error) <= 3e-7 * reaches[i]; }))
        return false;
    }
  }
  for (float& value : x) value = draw(random);
  kernel_set.multiply(Matmul{packed, nullptr, false, x.data(), m, out.data(), n});
  add_to(digest, out);
  return true;
}

// With feedback that moves nothing, a trellis's rounded values are those that its codes stand for.
bool trellis_is_right(const KernelSet& kernel_set, const Form& form, int64_t k, uint64_t& digest,
                      std::mt19937& random) {
  RandomWeight weight(form, kPanel, k, random);
  for (int i = 0; i < 1 << form.bits; ++i) weight.f.table[i] = i * 63 / (1 << form.bits);
  std::vector<float> weights(k * kPanel), scales(kPanel), shares(k * k), costs(k, 1), rounded(weights);
  std::vector<uint32_t> codes(k * kPanel);
  for (float& value : weights) value = draw(random);
  kernel_set.fit({weight.f, weights.data(), scales.data(), weight.codes.data()});
  double errors[2] = {}, squares = 0;
  for (int64_t i = 0; i < k * kPanel; ++i) {
    errors[0] += std::pow(weights[i] - scales[i % kPanel] * (weight.level(i % kPanel, i / kPanel) - 32), 2);
    squares += weights[i] * weights[i];
  }
  add_to(digest, scales);
  kernel_set.feed_back({weight.f, weights.data(), weights.data(), shares.data(), costs.data(), 1, rounded.data(),
                        codes.data(), scales.data()});
  for (int64_t i = 0; i < k * kPanel; ++i) errors[1] += std::pow(weights[i] - rounded[i], 2);
  add_to(digest, rounded);
  return std::max(errors[0], errors[1]) < 4 * squares / (1 << 2 * form.bits);
}

}  // namespace

int code_at(const Format& f, const uint32_t* codes, int64_t channel, int64_t column) {
  const uint32_t* words =
      codes + ((channel / kPanel) * f.blocks + column / kBlock) * f.bits * kPanel + channel % kPanel;
  const int quad = column % kBlock / 4;
  int code = 0;
  const int part_bits = f.bits == kLongBits ? f.bits / 2 : f.bits;
  for (int below = 0; below < f.bits;) {
    for (int width = 8; width > 0; below += part_bits & width, width /= 2) {
      if (!(part_bits & width)) continue;
      const uint32_t word = words[(below + quad % width) * kPanel];
      code |= (word >> (column % 4 * 8 + quad / width * width) & ((1 << width) - 1)) << below;
    }
  }
  return code;
}

uint64_t check_forms(const KernelSet& kernel_set) {
  std::mt19937 random(0);
  uint64_t digest = 1;
  for (const Form& form : kForms) {
    bool is_right = form.levels != Levels::kTrellis || (trellis_is_right(kernel_set, form, 128, digest, random) &&
                                                        trellis_is_right(kernel_set, form, 64, digest, random));
    // Each number of rows that a tile can have, several chunks, and several bands.
    for (const int64_t m : {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 21, 25, 140, 270}) {
      const int64_t n = m == 1 || m == 7 ? 70 : 17, k = m == 9 || m == 14 ? 1088 : m < 7 ? 320 : 64;
      is_right = is_right && form_is_right(kernel_set, form, m, n, k, digest, random);
    }
    if (!is_right) {
      std::printf("form %d is wrong\n", static_cast<int>(&form - kForms));
      return 0;
    }
  }
  return digest;
}
