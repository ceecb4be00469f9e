// Attention over the cache. A query's result depends on nothing but the query and the tokens that it sees: each span
// of tiles gets a softmax of its own, and the spans are merged in order.
#pragma once

#include <utility>

#include "kernels/elementwise.h"

namespace anyshard {
namespace {

constexpr int kTokenVectors = kTileTokens / kLanes;
constexpr int kStripLanes = kTileVectors * kLanes;
constexpr int kPairBytes = 4;

ANYSHARD_INLINE inline Ints load_pairs(const int16_t* codes) { return load<Ints>(codes); }
ANYSHARD_INLINE inline Ints load_pairs(const int8_t* codes) { return widen_bytes(codes); }

// A matrix of 16-bit codes, whose rows each meet a strip of the cache.
struct PairRows {
  const char* first;
  int64_t stride;  // in bytes
  int64_t pairs;
};

// Pieces of the keys or the values that come next. They are fetched side by side, which memory serves fastest.
struct Upcoming {
  const char* pieces[kSpanTiles];
  int64_t fetched;  // bytes of each

  template <int Bytes>
  ANYSHARD_INLINE void fetch(int piece) const {
    for (int line = 0; line < Bytes; line += 64) prefetch_far(pieces[piece], fetched + line);
  }
};

// The dot products of some rows with the tokens or features of one strip. It fetches as many bytes as it reads.
template <int Rows, class Code>
ANYSHARD_INLINE inline void dot_strip(const PairRows& rows, const Code* codes, int64_t strip, Upcoming& upcoming,
                                      Ints (&sums)[Rows][kTileVectors]) {
  constexpr int kBytesPerPair = 2 * kStripLanes * sizeof(Code);
  const int64_t panel_codes = rows.pairs * 2 * kPanel;
  codes += strip * kStripLanes / kPanel * panel_codes;
  for (int64_t first = 0; first < rows.pairs; first += kSpanTiles, upcoming.fetched += kBytesPerPair) {
    unroll<kSpanTiles>([&](auto i) ANYSHARD_INLINE {
      upcoming.fetch<kBytesPerPair>(i);
      Ints cached[kTileVectors];
      unroll<kTileVectors>([&](auto v) ANYSHARD_INLINE {
        const Code* panel = codes + v * kLanes / kPanel * panel_codes;
        cached[v] = load_pairs(panel + (first + i) * 2 * kPanel + v * kLanes % kPanel * 2);
      });
      unroll<Rows>([&](auto r) ANYSHARD_INLINE {
        const Ints own = Ints{} + load<int32_t>(rows.first + r * rows.stride + (first + i) * kPairBytes);
        unroll<kTileVectors>([&](auto v) ANYSHARD_INLINE { sums[r][v] = dot_pairs(sums[r][v], cached[v], own); });
      });
    });
  }
}

// The tokens of a tile that come before a slot, as bits.
inline uint64_t tokens_before(int64_t slot, int64_t tile) {
  const int64_t count = slot - tile * kTileTokens;
  return count <= 0 ? 0 : count >= kTileTokens ? ~uint64_t{0} : (uint64_t{1} << count) - 1;
}

template <int... Lane>
ANYSHARD_INLINE inline Floats where_set(uint64_t bits, Floats x, float otherwise, std::integer_sequence<int, Lane...>) {
  const Words own_bit = {(1u << Lane)...};
  return (own_bit & static_cast<uint32_t>(bits)) != 0 ? x : splat(otherwise);
}

// Replaces the values of the tokens that are not visible. The cache may hold anything for them, even NaN.
ANYSHARD_INLINE inline void hide(Floats (&x)[kTokenVectors], uint64_t visible, float replacement) {
  if (visible == ~uint64_t{0}) return;
  for (int v = 0; v < kTokenVectors; ++v) {
    x[v] = where_set(visible >> v * kLanes, x[v], replacement, std::make_integer_sequence<int, kLanes>{});
  }
}

void merge(const PartialAttention& into, const PartialAttention& next, int64_t width) {
  if (next.weights->total == 0) return;
  const float largest = into.weights->largest > next.weights->largest ? into.weights->largest : next.weights->largest;
  const Floats old_factor = power_of_two(splat(into.weights->largest - largest));
  const Floats new_factor = power_of_two(splat(next.weights->largest - largest));
  *into.weights = {largest, into.weights->total * old_factor[0] + next.weights->total * new_factor[0]};
  for (int64_t i = 0; i < width; i += kLanes) {
    store(into.sums + i, load<Floats>(into.sums + i) * old_factor + load<Floats>(next.sums + i) * new_factor);
  }
}

// The work of some queries on one span.
template <class Code>
class SpanAttention {
 public:
  SpanAttention(const Attention& attention, int64_t index) : a_(attention), first_tile_(index * kSpanTiles) {
    for (int tile = 0; tile < kSpanTiles; ++tile) {
      uint64_t seen_by_any = 0;
      for (int64_t q = 0; q < a_.count; ++q) seen_by_any |= visible_[q][tile] = visible_tokens(a_.queries[q], tile);
      if (seen_by_any) tiles_[tile_count_++] = tile;
    }
  }

  void run() {
    if (tile_count_ == 0) return;
    const bool is_last = (first_tile_ + kSpanTiles) * kTileTokens >= a_.queries[a_.count - 1].end;
    const CachedHead& next = is_last ? a_.next_head : a_.head;
    const char *values[kSpanTiles], *next_keys[kSpanTiles];
    for (int i = 0; i < kSpanTiles; ++i) {
      values[i] = address(tiles_[least(i, tile_count_ - 1)]) + values_offset(a_.format);
      const int64_t page = (is_last ? 0 : first_tile_ + kSpanTiles) + i;
      next_keys[i] = next.pages[least(page, next.page_count - 1)] + next.tile_offset;
    }
    for (int i = 0; i < tile_count_; ++i) score(tiles_[i], part_of(values, i));
    for (const char* tile : next_keys) {
      for (int64_t at = key_scales_offset(a_.format); at < tile_bytes(a_.format); at += 64) prefetch_far(tile, at);
    }
    weigh();
    for (int i = 0; i < tile_count_; ++i) add_values(tiles_[i], part_of(next_keys, i), i == 0);
    for (int64_t q = 0; q < a_.count; ++q) {
      merge({a_.result.weights + q, a_.result.sums + q * width()}, {totals_ + q, sums_ + q * width()}, width());
    }
  }

 private:
  int64_t width() const { return a_.format.width; }
  const char* address(int64_t tile) const { return a_.head.pages[first_tile_ + tile] + a_.head.tile_offset; }

  // What the work on one tile fetches. All of them together fetch as many tiles as there are, each in four pieces.
  Upcoming part_of(const char* const* tiles, int part) const {
    Upcoming result{};
    for (int stream = 0; stream < kSpanTiles; ++stream) {
      const int piece = stream * tile_count_ + part;
      result.pieces[stream] = tiles[piece / kSpanTiles] + piece % kSpanTiles * values_offset(a_.format) / kSpanTiles;
    }
    return result;
  }

  uint64_t visible_tokens(const Query& query, int tile) const {
    const int64_t page = first_tile_ + tile;
    const uint64_t in_range = tokens_before(query.end, page) & ~tokens_before(query.begin, page);
    return in_range && a_.unmasked ? in_range & a_.unmasked[page] : in_range;
  }

  template <class Body>
  ANYSHARD_INLINE void for_each_register_tile(const Body& body) const {
    for (int64_t first = 0; first < a_.count; first += kTileRows) {
      specialize<kTileRows>(least(kTileRows, a_.count - first), [&](auto rows) ANYSHARD_INLINE { body(first, rows); });
    }
  }

  __attribute__((noinline)) void score(int tile, Upcoming next) {
    const char* keys = address(tile);
    const float* scales = reinterpret_cast<const float*>(keys + key_scales_offset(a_.format));
    for_each_register_tile([&](int64_t first, auto rows) ANYSHARD_INLINE {
      next.fetched = 0;
      const PairRows queries{reinterpret_cast<const char*>(a_.query_codes + first * width()), 2 * width(), width() / 2};
      for (int strip = 0; strip < kTileTokens / kStripLanes; ++strip) {
        Ints sums[rows][kTileVectors] = {};
        dot_strip<rows>(queries, reinterpret_cast<const Code*>(keys), strip, next, sums);
        unroll<rows>([&](auto r) ANYSHARD_INLINE {
          unroll<kTileVectors>([&](auto v) ANYSHARD_INLINE {
            const int at = strip * kTileVectors + v;
            const Floats scale = load<Floats>(scales + at * kLanes) * a_.queries[first + r].scale;
            scores_[first + r][tile][at] = to_floats(sums[r][v]) * scale;
          });
        });
      }
    });
  }

  // Turns the scores into the codes of the weights, which take in the values' scales. Each step ends in a long chain
  // of instructions, so it runs for all queries, which the CPU overlaps.
  __attribute__((noinline)) void weigh() {
    for (int64_t q = 0; q < a_.count; ++q) totals_[q].largest = finish_scores(q);
    for (int64_t q = 0; q < a_.count; ++q) exponentiate_scores(q);
    for (int64_t q = 0; q < a_.count; ++q) choose_steps(q);
    for (int64_t q = 0; q < a_.count; ++q) {
      for (int i = 0; i < tile_count_; ++i) round_weights(q, tiles_[i]);
    }
  }

  // Caps and masks a query's scores, and returns the largest.
  ANYSHARD_INLINE float finish_scores(int64_t q) {
    Floats largest = splat(-kInfinity);
    for (int i = 0; i < tile_count_; ++i) {
      Floats(&scores)[kTokenVectors] = scores_[q][tiles_[i]];
      for (int v = 0; a_.softcap != 0 && v < kTokenVectors; ++v) scores[v] = soft_capped(scores[v], a_.softcap);
      hide(scores, visible_[q][tiles_[i]], -kInfinity);
      Floats own = splat(-kInfinity);
      for (const Floats score : scores) own = kLarger(score, own);
      largest = kLarger(own, largest);
    }
    return lane_max(largest);
  }

  ANYSHARD_INLINE void exponentiate_scores(int64_t q) {
    for (Floats& squares : lane_sums_[q].squares) squares = Floats{};
    const float shift = totals_[q].largest == -kInfinity ? 0 : totals_[q].largest;
    OrderedSum total;
    for (int i = 0; i < tile_count_; ++i) {
      const int tile = tiles_[i];
      const char* scales = address(tile) + value_scales_offset(a_.format);
      Floats weights[kTokenVectors];
      unroll<kTokenVectors>([&](auto v) ANYSHARD_INLINE { weights[v] = power_of_two(scores_[q][tile][v] - shift); });
      unroll<kTokenVectors>([&](auto v) ANYSHARD_INLINE {
        total.add(v, weights[v]);
        weights[v] *= load<Floats>(scales + v * sizeof(Floats));
      });
      hide(weights, visible_[q][tile], 0);
      OrderedSum squares;
      unroll<kTokenVectors>([&](auto v) ANYSHARD_INLINE {
        squares.add(v, weights[v] * weights[v]);
        scores_[q][tile][v] = weights[v];
      });
      lane_sums_[q].squares[tile] = squares.lanes();
    }
    lane_sums_[q].total = total.lanes();
  }

  ANYSHARD_INLINE void choose_steps(int64_t q) {
    constexpr float kLeastSquare = 1e-34f;  // so that squares which underflow cannot make a code too large
    totals_[q].total = lane_sum(lane_sums_[q].total);
    FourFloats lengths = lane_sums(lane_sums_[q].squares) + kLeastSquare;
    for (int tile = 0; tile < kSpanTiles; ++tile) lengths[tile] = __builtin_sqrtf(lengths[tile]);
    store(steps_[q], lengths * (1 / kCodeLength));
    store(factors_[q], kCodeLength / lengths);
  }

  ANYSHARD_INLINE void round_weights(int64_t q, int tile) {
    const Floats factor = splat(factors_[q][tile]);
    // The low bits of each sum are the nearest whole number.
    const auto code = [&](int v) { return (Words)multiply_add(scores_[q][tile][v], factor, splat(kNoFraction)); };
    for (int v = 0; v < kTokenVectors / 2; ++v) {
      weight_codes_[q][tile][v] = (code(v) & 0xffff) | code(v + kTokenVectors / 2) << 16;
    }
  }

  __attribute__((noinline)) void add_values(int tile, Upcoming next, bool is_first) {
    const char* values = address(tile) + values_offset(a_.format);
    for_each_register_tile([&](int64_t first, auto rows) ANYSHARD_INLINE {
      next.fetched = 0;
      const PairRows weights{reinterpret_cast<const char*>(weight_codes_[first][tile]), sizeof weight_codes_[0],
                             kTileTokens / 2};
      for (int64_t strip = 0; strip < width() / kStripLanes; ++strip) {
        Ints dots[rows][kTileVectors] = {};
        dot_strip<rows>(weights, reinterpret_cast<const Code*>(values), strip, next, dots);
        unroll<rows>([&](auto r) ANYSHARD_INLINE {
          unroll<kTileVectors>([&](auto v) ANYSHARD_INLINE {
            float* sum = sums_ + (first + r) * width() + strip * kStripLanes + v * kLanes;
            const Floats earlier = is_first ? Floats{} : load<Floats>(sum);
            store(sum, multiply_add(to_floats(dots[r][v]), splat(steps_[first + r][tile]), earlier));
          });
        });
      }
    });
  }

  const Attention& a_;
  const int64_t first_tile_;
  int tiles_[kSpanTiles], tile_count_ = 0;  // those that any query sees
  uint64_t visible_[kMaxQueries][kSpanTiles];
  struct {
    Floats total, squares[kSpanTiles];
  } lane_sums_[kMaxQueries];  // of the weights, before and after they take in the values' scales
  float steps_[kMaxQueries][kSpanTiles], factors_[kMaxQueries][kSpanTiles];  // from codes to weights, and back
  WeightTotal totals_[kMaxQueries];
  Floats scores_[kMaxQueries][kSpanTiles][kTokenVectors];
  Words weight_codes_[kMaxQueries][kSpanTiles][kTokenVectors / 2];
  alignas(64) float sums_[kMaxQueries * kMaxHeadDim];
};

void attend(const Attention& attention, int64_t span) {
  if (attention.format.bits == 16) {
    SpanAttention<int16_t>(attention, span).run();
  } else {
    SpanAttention<int8_t>(attention, span).run();
  }
}

}  // namespace
}  // namespace anyshard
