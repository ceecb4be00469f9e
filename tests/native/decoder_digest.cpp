#include "decoder_digest.h"

#include <bit>
#include <deque>
#include <numeric>
#include <random>
#include <thread>

#include "decoder/sampler.h"
#include "decoder/step.h"

using namespace anyshard;

namespace {

constexpr int64_t kHidden = 40, kHeadDim = 10, kInner = 35, kVocabulary = 50, kExperts = 3, kTokens = 300;

int32_t on_new_threads(int64_t begin, int64_t end, int64_t, void (*body)(int64_t, int64_t, void*), void* context) {
  std::vector<std::thread> helpers;
  for (int64_t i = begin + 1; i < end; ++i) helpers.emplace_back(body, i, i + 1, context);
  body(begin, begin + 1, context);
  for (std::thread& helper : helpers) helper.join();
  return 0;
}

// Makes weights from whole random numbers alone, so that they are the same on every CPU.
class Weights {
 public:
  std::span<const float> floats(int64_t count) {
    for (float& value : floats_.emplace_back(count)) value = (static_cast<int>(random_() % 200) - 70) / 128.0f;
    return floats_.back();
  }

  Norm norm(int64_t width) { return {floats(width), floats(width).data(), 1e-5f, 0.5f, true}; }

  Linear linear(int64_t n, int64_t k, int bits, int64_t stacked = 1) {
    const Format f = make_format(n, k, 0, bits, 1, false);
    for (uint32_t& word : codes_.emplace_back(stacked * code_count(f))) word = random_();
    const uint16_t* scales = halves(stacked * scale_count(f), (10 - bits) << 10, 1024);
    const uint16_t* column_scales = halves(stacked * column_scale_count(f), 126 << 7, 256);
    Linear result{{f, codes_.back().data(), scales, column_scales}, {}, stacked};
    for (int64_t i = 0; i < stacked; ++i) result.bias.push_back(floats(n));
    return result;
  }

 private:
  const uint16_t* halves(int64_t count, int least_bits, int range) {
    for (uint16_t& bits : halves_.emplace_back(count)) bits = least_bits + random_() % range;
    return halves_.back().data();
  }

  std::mt19937 random_;
  std::deque<std::vector<float>> floats_;
  std::deque<std::vector<uint32_t>> codes_;
  std::deque<std::vector<uint16_t>> halves_;
};

Layer make_layer(Weights& weights, bool is_plain) {
  const int64_t stacked = is_plain ? 1 : kExperts;
  return {
      .attention = {.heads = {kHeadDim, 4, 2, 2, 0},
                    .qkv_proj = {weights.linear(8 * kHeadDim, kHidden, 4)},
                    .o_proj = weights.linear(kHidden, 4 * kHeadDim, 8),
                    .inner = {4 * kHeadDim},
                    .query_norm = weights.norm(kHeadDim),
                    .key_norm = weights.norm(kHeadDim),
                    .rotary = 0,
                    .window = is_plain ? std::nullopt : std::optional<int64_t>(70),
                    .scaling = 0.4f,
                    .softcap = is_plain ? 0.0f : 5.0f,
                    .sinks = weights.floats(is_plain ? 0 : 4)},
      .mlp = {.up_proj = {weights.linear(2 * kInner, kHidden, 3, stacked)},
              .down_proj = weights.linear(kHidden, kInner, 5, stacked),
              .inner = {kInner},
              .activation = {is_plain ? ActivationFunction::kGeluTanh : ActivationFunction::kClampedSwiglu, 1.5f, 3},
              .gates = is_plain ? Gates::kHalves : Gates::kPairs,
              .router = is_plain
                            ? std::nullopt
                            : std::optional(Router{weights.floats(kExperts * kHidden), nullptr, kExperts, 2, true})},
      .before_attention = weights.norm(kHidden),
      .before_mlp = weights.norm(kHidden),
      .after_attention = std::nullopt,
      .after_mlp = weights.norm(kHidden),
      .scale = 0.7f};
}

Model make_model(Weights& weights) {
  const Linear table = weights.linear(kVocabulary, kHidden, 6);
  return {.rank = 0,
          .hidden = {kHidden},
          .tokens = Embedding{{}, table.weight, {kVocabulary}, 2.0f},
          .positions = std::nullopt,
          .input_scale = 1.5f,
          .rotaries = {{weights.floats(4), 1.0f}},
          .layers = {make_layer(weights, true), make_layer(weights, false)},
          .final_norm = weights.norm(kHidden),
          .output = OutputLayer{table, {kVocabulary}, 0.5f, 20.0f}};
}

}  // namespace

uint64_t decoder_digest(const Kernels& kernels, int64_t threads, int64_t step_tokens) {
  Weights weights;
  const Model model = make_model(weights);
  check(model);
  Cache cache({2, 2, kHeadDim, 16});
  std::vector<char*> pages;
  for (int64_t page = 0; page * kTileTokens < kTokens; ++page) pages.push_back(cache.page(page));

  std::vector<float> logits(kTokens * kVocabulary);
  for (int64_t first = 0; first < kTokens; first += step_tokens) {
    const int64_t count = least(step_tokens, kTokens - first);
    Batch batch{cache.shape(), {{pages, {}, first, count, count}}, std::vector<int64_t>(count), {}, nullptr};
    std::iota(batch.positions.begin(), batch.positions.end(), first);
    for (const int64_t position : batch.positions) batch.tokens.push_back(position * position % kVocabulary);
    run_step({&kernels, on_new_threads}, threads, model, batch, {}, &logits[first * kVocabulary]);
  }

  uint64_t digest = 0;
  const auto add = [&](uint64_t value) { digest = (digest ^ value) * 0x100000001b3; };
  for (int64_t row = 0; row < kTokens; ++row) {
    const std::span<const float> own(&logits[row * kVocabulary], kVocabulary);
    const int64_t token = sample(kernels, own, {2.0f, 20, 0.9f, 0.01f}, row / 512.0);
    if (token < 0) return threads;  // which no other run gives
    for (const float logit : own) add(std::bit_cast<uint32_t>(logit));
    add(token), add(std::bit_cast<uint32_t>(log_probabilities(kernels, own, {&token, 1})[0]));
  }
  return digest;
}
