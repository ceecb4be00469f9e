// Every kernel set that this CPU runs, against scalar integer arithmetic. It needs no Python, so it can run
// under sanitizers and emulators. Buffers have their exact sizes, so that a sanitizer sees any overrun.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

#include "check_forms.h"
#include "decoder/cache.h"
#include "decoder_digest.h"
#include "kernels/kernel_set.h"

using namespace anyshard;

namespace {

// Stands in for torch's pool.
int32_t on_new_threads(int64_t begin, int64_t end, int64_t, void (*body)(int64_t, int64_t, void*), void* context) {
  std::vector<std::thread> helpers;
  for (int64_t i = begin + 1; i < end; ++i) helpers.emplace_back(body, i, i + 1, context);
  body(begin, begin + 1, context);
  for (std::thread& helper : helpers) helper.join();
  return 0;
}

double from_half(uint16_t half) {
  return std::ldexp(1024 + (half & 1023), (half >> 10 & 31) - 25) * (half >> 15 ? -1 : 1);
}

Format plain_format(int64_t n, int64_t k, int64_t lead, int bits, int64_t group_blocks, bool zero_point) {
  return make_format(n, k, lead, {bits, zero_point ? Grid::kZeroPoint : Grid::kScale}, group_blocks);
}

int64_t grid_at(const Format& f, int64_t channel, int64_t column) {
  const int64_t group = f.span == Span::kHalfBlock ? column / 16 : column / kBlock / f.group_blocks;
  return (channel / kPanel * group_count(f) + group) * group_stride(f) + channel % kPanel;
}

bool product_is_right(const KernelSet& kernel_set, const Format& f, int64_t m, std::mt19937& random) {
  const int64_t panels = ceil_div(f.n, kPanel), k = f.k, lead = f.lead;
  std::vector<uint32_t> codes(panels * f.blocks * f.bits * kPanel);
  std::vector<uint16_t> scales(panels * group_count(f) * group_stride(f));
  std::vector<float> x(m * k), bias(f.n), out(m * f.n);
  std::normal_distribution<float> normal;
  for (auto& word : codes) word = random();
  for (auto& half : scales) half = (random() & 0x83ff) | (10 + random() % 8) << 10;
  for (auto& value : x) value = normal(random);
  for (auto& value : bias) value = normal(random);
  std::vector<int32_t> order(k);
  std::iota(order.begin(), order.end(), 0);
  const bool is_permuted = random() % 3 == 0;
  if (is_permuted) std::ranges::shuffle(order, random);
  const PackedWeight weight{f, codes.data(), scales.data(), nullptr, is_permuted ? order.data() : nullptr};
  kernel_set.multiply(Matmul{weight, bias.data(), false, x.data(), m, out.data(), f.n});

  for (int64_t at = 0; at < m * f.n; ++at) {
    const int64_t row = at / f.n, channel = at % f.n;
    const auto input = [&](int64_t column) {
      return column >= lead && column < lead + k ? x[row * k + order[column - lead]] : 0;
    };
    double expected = bias[channel], reach = std::abs(expected);
    for (int64_t block = 0; block < f.blocks; ++block) {
      float step = 0;
      for (int i = 0; i < kBlock; ++i) step = std::fmax(step, std::abs(input(block * kBlock + i)) / 127);
      for (int64_t column = block * kBlock; step > 0 && column < (block + 1) * kBlock; ++column) {
        const uint16_t* grid = &scales[grid_at(f, channel, column)];
        const double scale = from_half(grid[0]),
                     zero = !has_shared_zero(f) ? from_half(grid[kPanel]) : shared_zero(f.bits);
        const double term = std::nearbyint(input(column) / step) * scale * step;
        const int code = code_at(f, codes.data(), channel, column);
        expected += term * (code - zero);
        reach += std::abs(term) * (code + std::abs(zero));
      }
    }
    if (!(std::abs(out[at] - expected) <= 3e-7 * reach)) return false;
  }
  return true;
}

// Powers of two from 1/4 to 2, as bfloat16.
std::vector<uint16_t> random_column_scales(int64_t count, std::mt19937& random) {
  std::vector<uint16_t> column_scales(count);
  for (auto& bits : column_scales) bits = (125 + random() % 4) << 7;
  return column_scales;
}

float column_scale(uint16_t bits) { return std::ldexp(1.0f, (bits >> 7) - 127); }
float hadamard_entry(unsigned row, unsigned column) { return std::popcount(row & column) % 2 ? -1 : 1; }

// Small whole numbers make every sum exact. A rotated product must then be the plain one of the rotated input.
bool rotation_is_right(const KernelSet& kernel_set, const Format& f, int64_t m, std::mt19937& random) {
  const int64_t columns = column_scale_count(f), panels = ceil_div(f.n, kPanel);
  const std::vector<uint16_t> column_scales = random_column_scales(columns, random), scales(scale_count(f), 0x3c00);
  std::vector<uint32_t> codes(code_count(f));
  std::vector<float> x(m * f.k), rotated_x(m * columns), out(m * f.n), expected(m * f.n);
  for (auto& word : codes) word = random();
  for (int64_t at = 0; at < m * f.k; ++at) {
    const int64_t column = f.lead + at % f.k;
    x[at] = static_cast<float>(random() % 19) - 9;
    float* block = &rotated_x[at / f.k * columns + column / kBlock * kBlock];
    for (int i = 0; i < kBlock; ++i)
      block[i] += x[at] * column_scale(column_scales[column]) * hadamard_entry(column, i);
  }
  const Format plain = make_format(f.n, columns, 0, f, f.group_blocks);
  kernel_set.multiply(
      Matmul{{f, codes.data(), scales.data(), column_scales.data()}, nullptr, false, x.data(), m, out.data(), f.n});
  kernel_set.multiply(
      Matmul{{plain, codes.data(), scales.data()}, nullptr, false, rotated_x.data(), m, expected.data(), f.n});

  std::vector<float> weights(panels * columns * kPanel), rotated_weights(weights);
  for (int64_t at = 0; at < std::ssize(weights); ++at) {
    const int64_t column = at / kPanel % columns;
    weights[at] = static_cast<float>(random() % 19) - 9;
    for (int i = 0; i < kBlock; ++i) {
      rotated_weights[at + (i - column % kBlock) * kPanel] +=
          weights[at] / column_scale(column_scales[column]) * hadamard_entry(column, i) / kBlock;
    }
  }
  kernel_set.rotate({f, weights.data(), column_scales.data()});
  return out == expected && weights == rotated_weights;
}

// Each column must get the value on the grid that is nearest to its target plus its shares of the earlier errors.
bool feedback_is_right(const KernelSet& kernel_set, int64_t n, int bits, std::mt19937& random) {
  const int64_t k = kBlock, channels = ceil_div(n, kPanel) * kPanel;
  std::vector<float> weights(channels * k), targets(weights), rounded(weights), shares(k * k), costs(k, 1),
      scales(channels);
  std::vector<uint32_t> codes(channels * k);
  std::normal_distribution<float> normal;
  for (auto* each : {&weights, &targets, &shares}) {
    for (auto& value : *each) value = normal(random) / 8;
  }
  kernel_set.feed_back({make_format(n, k, 0, {bits}, 1), weights.data(), targets.data(), shares.data(), costs.data(), 1,
                        rounded.data(), codes.data(), scales.data()});
  for (int64_t at = 0; at < channels * k; ++at) {
    const int64_t column = at / kPanel % k;
    double target = targets[at];
    for (int64_t i = 0, earlier = at - column * kPanel; i < column; ++i, earlier += kPanel) {
      target += shares[i * k + column] * (weights[earlier] - rounded[earlier]);
    }
    const double scale = scales[at / (k * kPanel) * kPanel + at % kPanel],
                 code = rounded[at] / scale + shared_zero(bits);
    const double exact = std::clamp<double>(target / scale + shared_zero(bits), 0, (1 << bits) - 1);
    if (code != codes[at] || !(std::abs(code - exact) < 0.501)) return false;
  }
  return true;
}

// Each row must be what its expert gives for it alone.
bool grouped_product_is_right(const KernelSet& kernel_set, const Format& f, int64_t count, std::mt19937& random) {
  const int64_t expert_count = 3, x_rows = count / 2 + 1;
  std::vector<uint32_t> codes(expert_count * code_count(f));
  std::vector<uint16_t> scales(expert_count * scale_count(f));
  std::vector<float> x(x_rows * f.k), out(count * f.n), expected(f.n);
  std::vector<int64_t> rows(count), experts(count);
  std::normal_distribution<float> normal;
  for (auto& word : codes) word = random();
  for (auto& half : scales) half = (random() & 0x83ff) | 10 << 10;
  for (auto& value : x) value = normal(random);
  for (auto& row : rows) row = random() % x_rows;
  for (auto& expert : experts) expert = random() % expert_count;
  std::ranges::sort(experts);
  const std::vector<uint16_t> column_scales = random_column_scales(expert_count * column_scale_count(f), random);
  kernel_set.multiply_grouped({{f, codes.data(), scales.data(), column_scales.data()},
                               ceil_div(f.n, kPanel),
                               x.data(),
                               rows,
                               experts,
                               out.data(),
                               f.n});

  for (int64_t i = 0; i < count; ++i) {
    const PackedWeight weight{f, codes.data() + experts[i] * code_count(f), scales.data() + experts[i] * scale_count(f),
                              column_scales.data() + experts[i] * column_scale_count(f)};
    kernel_set.multiply(Matmul{weight, nullptr, false, x.data() + rows[i] * f.k, 1, expected.data(), f.n});
    for (int64_t channel = 0; channel < f.n; ++channel) {
      if (!(std::abs(out[i * f.n + channel] - expected[channel]) <= 1e-5 * (1 << f.bits))) return false;
    }
  }
  return true;
}

// Each weight must get the code nearest to it on the fitted grid.
bool encoding_is_right(const KernelSet& kernel_set, Format f, std::mt19937& random) {
  f = make_format(f.n, f.k, 0, f, f.group_blocks);
  const int64_t panels = ceil_div(f.n, kPanel), k = f.k;
  std::vector<float> weights(panels * k * kPanel), scales(panels * group_count(f) * group_stride(f));
  std::vector<uint32_t> codes(panels * f.blocks * f.bits * kPanel);
  std::normal_distribution<float> normal;
  for (auto& weight : weights) weight = normal(random);
  const Encoding encoding{f, weights.data(), scales.data(), codes.data()};
  kernel_set.fit(encoding);
  kernel_set.encode(encoding);
  for (int64_t at = 0; at < f.n * k; ++at) {
    const int64_t channel = at / k, column = at % k;
    const float* grid = &scales[grid_at(f, channel, column)];
    const float weight = weights[(channel / kPanel * k + column) * kPanel + channel % kPanel];
    const float exact = weight / grid[0] + (!has_shared_zero(f) ? grid[kPanel] : shared_zero(f.bits));
    if (code_at(f, codes.data(), channel, column) != std::nearbyint(std::fmin(std::fmax(exact, 0), (1 << f.bits) - 1)))
      return false;
  }
  return true;
}

bool packing_is_right(const KernelSet& kernel_set, const Format& f, std::mt19937& random) {
  const int64_t columns = f.blocks * kBlock;
  std::vector<uint32_t> quads(f.n * f.blocks * kQuads), codes(code_count(f));
  for (auto& quad : quads) quad = random() & ((1u << f.bits) - 1) * 0x01010101u;
  kernel_set.pack({f, quads.data(), codes.data()});
  for (int64_t at = 0; at < f.n * columns; ++at) {
    if (code_at(f, codes.data(), at / columns, at % columns) != static_cast<uint8_t>(quads[at / 4] >> at % 4 * 8))
      return false;
  }
  return true;
}

// The forms that only other tools' files have, and that ranks may divide by their inputs.
Format foreign_format(const Format& f, int choice) {
  const int bits = std::array{2, 3, 6, kLongBits}[choice];
  const Form form{bits, bits == 2 ? Grid::kZeroPoint : Grid::kScale,
                  bits == kLongBits ? Span::kBlock : Span::kHalfBlock};
  return make_format(f.n, f.k, f.lead, form, 1);
}

bool wide_product_is_right(const KernelSet& kernel_set, int64_t m, int64_t n, int64_t k, std::mt19937& random) {
  if (k == 0) return true;
  // Powers of two with either sign, so that every sum is exact.
  const uint16_t ones[] = {0x3c00, 0x3f80}, doubling[] = {0x400, 0x80};
  const bool is_bfloat16 = random() % 2 == 1;
  std::vector<float> x(m * k), values(n * k), out(m * n);
  std::vector<uint16_t> weight(n * k);
  for (float& value : x) value = static_cast<float>(random() % 9);
  for (int64_t i = 0; i < n * k; ++i) {
    const int exponent = random() % 3, sign = random() % 2;
    weight[i] = sign << 15 | (ones[is_bfloat16] + exponent * doubling[is_bfloat16]);
    values[i] = (1 - 2 * sign) * (1 << exponent);
  }
  kernel_set.multiply_wide({x.data(), weight.data(), is_bfloat16, m, n, k, out.data()});
  for (int64_t i = 0; i < m * n; ++i) {
    if (out[i] != std::inner_product(&x[i / n * k], &x[i / n * k] + k, &values[i % n * k], 0.0f)) return false;
  }
  return true;
}

// Against doubles, on the keys and values as the cache holds them. Slots that no query sees hold NaN.
bool attention_is_right(const Kernels& kernels, int64_t head_dim, int64_t count, int bits, std::mt19937& random) {
  const CacheShape shape({CacheLayer{{1, head_dim}, bits}});
  const TileFormat format = shape.format(0);
  const int64_t width = format.width, tokens = count + random() % 300, pages = ceil_div(tokens, kTileTokens);
  std::vector<std::vector<char>> tiles(pages, std::vector<char>(shape.page_bytes(), -1));
  std::vector<const char*> addresses;
  for (const auto& tile : tiles) addresses.push_back(tile.data());
  // Equal features of equal signs give the largest sums that the codes allow.
  const bool is_extreme = random() % 4 == 0;
  std::normal_distribution<float> normal;
  std::vector<float> keys(tokens * head_dim), values(keys), queries(count * head_dim);
  for (auto* each : {&queries, &keys, &values}) {
    for (auto& value : *each) value = is_extreme ? 1 : normal(random);
  }
  for (int64_t token = 0; token < tokens; ++token) {
    const Slot slot{head_dim, format, tiles[token / kTileTokens].data(), token % kTileTokens};
    kernels.write_slot(slot, &keys[token * head_dim], &values[token * head_dim]);
    read_slot(slot, &keys[token * head_dim], &values[token * head_dim]);
  }
  std::vector<int16_t> codes(count * width);
  std::vector<Query> ranges;
  const int64_t window = 1 + random() % 400;
  for (int64_t q = 0, end = tokens - count + 1; q < count; ++q, ++end) {
    const float scale = kernels.round_query(&queries[q * head_dim], head_dim, width, &codes[q * width]) / 4;
    ranges.push_back({scale, std::max<int64_t>(0, end - window), end});
  }
  std::vector<WeightTotal> totals(count);
  std::vector<float> sums(count * width);
  const CachedHead head{addresses.data(), pages, 0};
  const Attention attention{
      format, head, head, nullptr, 0, count, ranges.data(), codes.data(), {totals.data(), sums.data()}};
  for (int64_t span = 0; span * kSpanTiles < pages; ++span) kernels.attend(attention, span);

  for (int64_t q = 0; q < count; ++q) {
    std::vector<double> expected(head_dim);
    double total = 0;
    for (int64_t token = ranges[q].begin; token < ranges[q].end; ++token) {
      const float* key = &keys[token * head_dim];
      const double weight = std::exp2(std::inner_product(key, key + head_dim, &queries[q * head_dim], 0.0) / 4);
      for (int64_t i = 0; i < head_dim; ++i) expected[i] += weight * values[token * head_dim + i];
      total += weight;
    }
    for (int64_t i = 0; i < head_dim; ++i) {
      const double found = sums[q * width + i] / totals[q].total / largest_value_code(bits);
      if (!(std::abs(found - expected[i] / total) < 1e-3)) return false;
    }
  }
  return true;
}

bool floats_are_right(const Kernels& kernels, int64_t width, std::mt19937& random) {
  std::vector<float> inputs(width), factors(width), silu(width), gelu(width), clamped(width), powers(width);
  std::normal_distribution<float> normal(0, 3);
  for (auto* each : {&inputs, &factors}) {
    for (auto& value : *each) value = normal(random);
  }
  std::vector<float> capped = inputs;
  const auto largest = std::ranges::max_element(inputs);
  kernels.activate({ActivationFunction::kSilu}, inputs.data(), factors.data(), silu.data(), width);
  kernels.activate({ActivationFunction::kGeluTanh}, inputs.data(), nullptr, gelu.data(), width);
  kernels.activate({ActivationFunction::kClampedSwiglu, 1.5, 2}, inputs.data(), factors.data(), clamped.data(), width);
  kernels.soft_cap(capped.data(), width, 5);
  kernels.exponentiate(inputs.data(), *largest, 2, powers.data(), width);
  for (int64_t i = 0; i < width; ++i) {
    const double x = inputs[i], inner = std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x), gate = std::min(x, 2.0);
    const double errors[] = {silu[i] - x / (1 + std::exp(-x)) * factors[i], gelu[i] - x / 2 * (1 + std::tanh(inner)),
                             clamped[i] - gate / (1 + std::exp(-1.5 * gate)) * (std::clamp(factors[i], -2.f, 2.f) + 1),
                             capped[i] - 5 * std::tanh(x / 5), powers[i] - std::exp(2 * (x - *largest))};
    for (const double error : errors) {
      if (!(std::abs(error) < 3e-5)) return false;
    }
  }
  return kernels.find_largest(inputs.data(), width) == largest - inputs.begin();
}

}  // namespace

#if defined(ANYSHARD_EMULATED_KERNELS)
namespace anyshard {
extern const Kernels kEmulated;
}
#endif

// Prints the name of each kernel set that is right, with a digest of its results.
int main() {
  auto all_kernels = supported_kernels();
#if defined(ANYSHARD_EMULATED_KERNELS)
  all_kernels.emplace_back("emulated", &kEmulated);
#endif
  for (const auto& [name, kernels] : all_kernels) {
    const KernelSet kernel_set{kernels};
    std::mt19937 random(0);
    const auto one_of = [&](std::initializer_list<int64_t> values) { return values.begin()[random() % values.size()]; };
    for (int trial = 0; trial < 640; ++trial) {
      const int64_t m = one_of({0, 1, 1, 2, 3, 4, 5, 6, 7, 8, 11, 17, 98}), lead = one_of({0, 0, 5, 40});
      const int64_t k = one_of({0, 1, 32, 33, 100, m < 10 ? 1100 : 70}),
                    n = one_of({0, 1, 16, 17, 33, m < 10 ? 70 : 5});
      const Format f = plain_format(n, k, lead, trial % 8 + 1, one_of({1, 2, 3, 100}), trial / 8 % 2 == 1);
      if (!product_is_right(kernel_set, f, m, random) || !encoding_is_right(kernel_set, f, random) ||
          !rotation_is_right(kernel_set, f, m % 9, random) || !feedback_is_right(kernel_set, n % 20, f.bits, random) ||
          !grouped_product_is_right(kernel_set, f, m, random) ||
          (trial % 3 == 0 && (!product_is_right(kernel_set, foreign_format(f, trial % 4), m, random) ||
                              !packing_is_right(kernel_set, f, random))) ||
          !wide_product_is_right(kernel_set, m % 4, n, k, random) ||
          !floats_are_right(*kernels, one_of({2, 8, 64, 80, 600}), random) ||
          (trial % 16 == 0 &&
           !attention_is_right(*kernels, one_of({2, 8, 64, 80, 150}), 1 + m % kMaxQueries, one_of({8, 16}), random))) {
        std::printf("%s is wrong in trial %d, at %d bits\n", name.c_str(), trial, f.bits);
        return 1;
      }
    }
    const uint64_t digest = decoder_digest(kernel_set, 1, 300);
    if (digest != decoder_digest({kernels, on_new_threads}, 3, 7) ||
        digest != decoder_digest(kernel_set.with_threads(4), 3, 50)) {
      std::printf("%s gives other bits on more threads, or in smaller steps\n", name.c_str());
      return 1;
    }
    const uint64_t of_forms = check_forms(kernel_set);
    if (of_forms == 0) return 1;
    std::printf("%s %llx\n", name.c_str(), static_cast<unsigned long long>(digest ^ of_forms));
  }
}
