#include "decoder_digest.h"

#include <bit>
#include <deque>
#include <numeric>
#include <random>

#include "decoder/sampler.h"
#include "decoder/step.h"

using namespace anyshard;

namespace {

constexpr int64_t kHidden = 40, kHeadDim = 10, kInner = 35, kVocabulary = 50, kExperts = 3, kTokens = 300;

// Makes weights from whole random numbers alone, so that they are the same on every CPU.
class Weights {
 public:
  std::span<const float> floats(int64_t count) {
    for (float& value : floats_.emplace_back(count)) value = (static_cast<int>(random_() % 200) - 70) / 128.0f;
    return floats_.back();
  }

  Norm norm(int64_t width) { return {floats(width), floats(width).data(), 1e-5f, 0.5f, true}; }

  Linear linear(int64_t n, int64_t k, int bits, int64_t stacked = 1) {
    const Format f = make_format(n, k, 0, {bits}, 1);
    for (uint32_t& word : codes_.emplace_back(stacked * code_count(f))) word = random_();
    const uint16_t* scales = halves(stacked * scale_count(f), (10 - bits) << 10, 1024);
    const uint16_t* column_scales = halves(stacked * column_scale_count(f), 126 << 7, 256);
    Linear result{{f, codes_.back().data(), scales, column_scales}, {}, stacked, ceil_div(n, kPanel)};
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

// The digest depends on the order in which the weights are drawn.
void add_layer(Weights& weights, bool is_plain, std::vector<ResidualBlock>& blocks) {
  const int64_t stacked = is_plain ? 1 : kExperts;
  FieldMap attention{{"head_dim", kHeadDim},
                     {"query_heads", int64_t{4}},
                     {"kv_heads", int64_t{2}},
                     {"queries_per_kv", int64_t{2}},
                     {"first_head", int64_t{0}},
                     {"qkv_proj", Projection{weights.linear(8 * kHeadDim, kHidden, 4)}},
                     {"o_proj", weights.linear(kHidden, 4 * kHeadDim, 8)},
                     {"inner", Counts{4 * kHeadDim}},
                     {"query_norm", weights.norm(kHeadDim)},
                     {"key_norm", weights.norm(kHeadDim)},
                     {"rope", int64_t{0}},
                     {"scaling", 0.4f},
                     {"scale", 0.7f}};
  if (!is_plain) attention.insert({{"window", int64_t{70}}, {"softcap", 5.0f}, {"sinks", weights.floats(4)}});
  FieldMap mlp{{"up_proj", Projection{weights.linear(2 * kInner, kHidden, 3, stacked)}},
               {"down_proj", weights.linear(kHidden, kInner, 5, stacked)},
               {"inner", Counts{kInner}},
               {"activation", std::string(is_plain ? "gelu_tanh" : "clamped_swiglu")},
               {"slope", 1.5f},
               {"limit", 3.0f},
               {"gates", std::string(is_plain ? "halves" : "pairs")},
               {"scale", 0.7f}};
  if (!is_plain) {
    mlp.insert({{"router_weight", weights.floats(kExperts * kHidden)}, {"top_k", int64_t{2}}, {"renormalizes", true}});
  }
  attention.emplace("norm", weights.norm(kHidden));
  mlp.emplace("norm", weights.norm(kHidden));
  mlp.emplace("post_norm", weights.norm(kHidden));
  blocks.push_back(make_block("attention", attention));
  blocks.push_back(make_block(is_plain ? "mlp" : "moe", mlp));
}

std::vector<ResidualBlock> make_blocks(Weights& weights) {
  std::vector<ResidualBlock> blocks;
  for (const bool is_plain : {true, false}) add_layer(weights, is_plain, blocks);
  return blocks;
}

Model make_model(Weights& weights) {
  const Linear table = weights.linear(kVocabulary, kHidden, 6);
  return {.rank = 0,
          .hidden = {kHidden},
          .tokens = Embedding{table.weight, {kVocabulary}, 2.0f},
          .positions = std::nullopt,
          .input_scale = 1.5f,
          .ropes = {{weights.floats(4), 1.0f}},
          .blocks = make_blocks(weights),
          .final_norm = weights.norm(kHidden),
          .output = OutputLayer{table, {kVocabulary}, 0.5f, 20.0f}};
}

}  // namespace

uint64_t decoder_digest(const KernelSet& kernel_set, int64_t threads, int64_t step_tokens) {
  const Kernels& kernels = *kernel_set.kernels;
  Weights weights;
  const Model model = make_model(weights);
  check(model);
  Cache cache(std::vector(2, CacheLayer{{2, kHeadDim}, 16}));
  check_cache(model, cache.shape());
  std::vector<char*> pages;
  for (int64_t page = 0; page * kTileTokens < kTokens; ++page) pages.push_back(cache.page(page));

  std::vector<float> logits(kTokens * kVocabulary);
  for (int64_t first = 0; first < kTokens; first += step_tokens) {
    const int64_t count = least(step_tokens, kTokens - first);
    Batch batch{&cache.shape(), {{pages, {}, first, count, count}}, std::vector<int64_t>(count), {}, nullptr};
    std::iota(batch.positions.begin(), batch.positions.end(), first);
    for (const int64_t position : batch.positions) batch.tokens.push_back(position * position % kVocabulary);
    run_step(kernel_set, threads, model, batch, {}, &logits[first * kVocabulary]);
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
