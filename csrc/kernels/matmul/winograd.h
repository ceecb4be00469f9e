// Winograd's inner product, which trades a dot product for two additions of bytes:
//
//   w0 * x0 + w1 * x1 = (w1 + x0) * (w0 + x1) - w0 * w1 - x0 * x1
//
// The last two terms are known before a tile starts, and the sums are the same integers. AMD's cores have four vector
// pipes of which two multiply, so a tile that takes half of its channels this way keeps all four busy.
#pragma once

#include "packed.h"
#include "sums.h"

namespace anyshard {
namespace {

constexpr int kWinogradRows = 4, kWinogradVectors = kWideTileVectors / 2;
// A column of a block's first half is paired with that of its second half.
constexpr int kHalfQuads = kQuads / 2;
// They are added to w1 and w0, so that the first factor is an unsigned byte and the second a signed one.
constexpr int kUnsignedBias = kBoundedCode, kSignedBias = kBoundedCode - 128;
static_assert(kMirror + kUnsignedBias + kBoundedCode <= UINT8_MAX);

ANYSHARD_INLINE inline Words add_bytes(Words a, Words b) {
  using Bytes = uint8_t __attribute__((vector_size(sizeof(Words))));
  return (Words)((Bytes)a + (Bytes)b);
}

// What the biased factors' product has too much, and that depends on the activations alone.
template <int Count>
ANYSHARD_INLINE inline Words activation_terms(const Words (&block)[Count]) {
  Words terms{};
  for (int v = 0; v < Count / 2; ++v) {
    const Words x0 = block[v], x1 = block[Count / 2 + v];
    terms += (x0 + kUnsignedBias) * x1 + x0 * static_cast<uint32_t>(kSignedBias);
  }
  return terms;
}

// Biases the levels of a chunk's first vectors. Each group's `Scales::second` gets the bits of -sum(w0 * w1).
inline void prepare_for_winograd(Chunk& chunk, int64_t blocks) {
  for (int64_t first = 0; first < blocks; first += kWideBlocks) {
    Ints sums[kHalfQuads][kWinogradVectors] = {};
    for (int64_t block = first; block < least(first + kWideBlocks, blocks); ++block) {
      for_each_sum<kHalfQuads, kWinogradVectors>([&](int quad, int v) ANYSHARD_INLINE {
        Words& w0 = chunk.levels[(block * kQuads + quad) * kWideTileVectors + v];
        Words& w1 = (&w0)[kHalfQuads * kWideTileVectors];
        w0 = add_bytes(w0, Words{} + static_cast<uint8_t>(kSignedBias) * kEachByte);
        w1 = add_bytes(w1, Words{} + kUnsignedBias * kEachByte);
        sums[quad][v] = dot(sums[quad][v], w1, (Ints)w0);
      });
    }
    for (int v = 0; v < kWinogradVectors; ++v) {
      Ints total{};
      for (const auto& own : sums) total -= own[v];
      chunk.scales[first * kWideTileVectors + v].second = (Floats)total;
    }
  }
}

// The sums of a tile on such a chunk.
template <int Rows, int Vectors>
struct WinogradSums : RowSums<Rows, Vectors> {
  using RowSums<Rows, Vectors>::at;

  template <class Weights>
  ANYSHARD_INLINE void start(const Weights& weights, int64_t block, const ActivationBlock* x) {
    for_each_sum<Rows, Vectors>([&](int r, int v) ANYSHARD_INLINE {
      const Ints own = (Ints)weights.scales(block, 0, 0, v).second;
      at[r][v] = v < kWinogradVectors ? own + x[r].starts.winograd : Ints{} + x[r].starts.plain;
    });
  }

  template <int First, int Count, int Part, class Weights>
  ANYSHARD_INLINE void add_quads(Weights& weights, int64_t block, const ActivationBlock* x) {
    static_assert(First == 0 && Count == kQuads);
    unroll<kHalfQuads>([&](auto quad) ANYSHARD_INLINE {
      Words w0[Vectors], w1[Vectors];
      ANYSHARD_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        w0[v] = weights.template quad<quad, Part>(block, v);
        w1[v] = weights.template quad<quad + kHalfQuads, Part>(block, v);
      }
      ANYSHARD_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Words x0 = Words{} + load<uint32_t>(x[r].codes + 4 * quad);
        const Words x1 = Words{} + load<uint32_t>(x[r].codes + 4 * (quad + kHalfQuads));
        ANYSHARD_UNROLL
        for (int v = kWinogradVectors; v < Vectors; ++v) at[r][v] = dot(at[r][v], w0[v], (Ints)x0);
        ANYSHARD_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          at[r][v] = v < kWinogradVectors ? dot(at[r][v], add_bytes(w1[v], x0), (Ints)add_bytes(w0[v], x1))
                                          : dot(at[r][v], w1[v], (Ints)x1);
        }
      }
    });
  }
};

}  // namespace
}  // namespace anyshard
