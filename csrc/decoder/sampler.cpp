#include "sampler.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "sum_of.h"

namespace anyshard {
namespace {

struct Candidate {
  float weight;  // relative to the likeliest token's
  int32_t token;
};

bool is_likelier(const Candidate& a, const Candidate& b) {
  return a.weight != b.weight ? a.weight > b.weight : a.token < b.token;
}

std::vector<float> weights_of(const Kernels& kernels, std::span<const float> logits, float largest, float factor) {
  std::vector<float> weights(logits.size());
  kernels.exponentiate(logits.data(), largest, factor, weights.data(), std::ssize(logits));
  return weights;
}

double total_of(const std::vector<float>& weights) {
  return sum_of<double>(std::ssize(weights), [&](int64_t i) { return weights[i]; });
}

double total_of(const std::vector<Candidate>& candidates) {
  return sum_of<double>(std::ssize(candidates), [&](int64_t i) { return candidates[i].weight; });
}

// Tokens that tie with the last one stay too.
void keep_top_k(std::vector<float>& weights, int64_t k) {
  std::vector<float> largest(k);
  std::ranges::partial_sort_copy(weights, largest, std::greater());
  for (float& weight : weights) weight = weight < largest.back() ? 0 : weight;
}

std::vector<Candidate> candidates_from(const std::vector<float>& weights, float least_weight) {
  std::vector<Candidate> candidates;
  for (int32_t token = 0; token < std::ssize(weights); ++token) {
    if (weights[token] > 0 && weights[token] >= least_weight) candidates.push_back({weights[token], token});
  }
  return candidates;
}

// Keeps the fewest of the likeliest tokens that reach this weight together.
void keep_nucleus(std::vector<Candidate>& candidates, double wanted) {
  std::ranges::sort(candidates, is_likelier);
  size_t count = 1;
  for (double sum = candidates[0].weight; count < candidates.size() && sum < wanted;) sum += candidates[count++].weight;
  candidates.resize(count);
  std::ranges::sort(candidates, {}, &Candidate::token);
}

}  // namespace

int64_t sample(const Kernels& kernels, std::span<const float> logits, const Sampling& sampling, double draw) {
  const int64_t count = std::ssize(logits), best = kernels.find_largest(logits.data(), count);
  if (best < 0 || sampling.temperature == 0) return best;
  std::vector<float> weights = weights_of(kernels, logits, logits[best], 1 / sampling.temperature);
  if (0 < sampling.top_k && sampling.top_k < count) keep_top_k(weights, sampling.top_k);
  const double total = total_of(weights);
  // Lighter tokens cannot be in the nucleus, as all of them together weigh less than what it leaves out.
  const float outside_nucleus = std::min(1.0, (1.0 - sampling.top_p) * total / count);
  std::vector<Candidate> candidates = candidates_from(weights, std::max(sampling.min_p, outside_nucleus));
  if (candidates.empty()) return -1;
  if (sampling.top_p < 1) keep_nucleus(candidates, sampling.top_p * total);

  double left = draw * total_of(candidates);
  for (const Candidate& candidate : candidates) {
    left -= candidate.weight;
    if (left < 0) return candidate.token;
  }
  return candidates.back().token;
}

std::vector<float> log_probabilities(const Kernels& kernels, std::span<const float> logits,
                                     std::span<const int64_t> tokens) {
  std::vector<float> result(tokens.size(), NAN);
  const int64_t best = kernels.find_largest(logits.data(), std::ssize(logits));
  if (best < 0) return result;
  const double log_total = std::log(total_of(weights_of(kernels, logits, logits[best], 1)));
  for (size_t i = 0; i < tokens.size(); ++i) result[i] = double{logits[tokens[i]]} - logits[best] - log_total;
  return result;
}

}  // namespace anyshard
