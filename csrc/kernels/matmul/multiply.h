// Divides the integer matrix product into tasks, and a task into register tiles.
//
// A few rows wait on memory, and read the weight where it is stored. Their task takes one strip of channels from each
// of kStreams parts of the weight. With more rows, a task is a band of rows times a strip, which it unpacks a chunk at
// a time.
#pragma once

#include <utility>

#include "bfloat16.h"
#include "tile.h"
#include "winograd.h"

namespace anyshard {
namespace {

// A band's activations should stay in the second cache, which is larger on CPUs with AVX-512.
constexpr int kShortBandRows = 132, kBandRows = (kLanes == 16 ? 2 : 1) * kShortBandRows;
static_assert(kWideTileRows >= kTileRows && kWideTileVectors >= kTileVectors);

// A tile that needs one set of sums, and not two, has room for more.
constexpr bool has_wide_tile(const Form& f) { return is_wide(f) && (kHasShortSums ? is_bounded(f) : parts_of(f) == 1); }
constexpr int tile_rows(const Form& f) { return has_wide_tile(f) ? kWideTileRows : kTileRows; }
constexpr int tile_vectors(const Form& f) { return has_wide_tile(f) ? kWideTileVectors : kTileVectors; }
constexpr int stream_rows(const Form& f) { return has_wide_tile(f) ? kWideStreamRows : kTileRows; }
constexpr int chunk_blocks(const Form& f) { return Chunk::kVectors / (parts_of(f) * kQuads * tile_vectors(f)); }

// Many forms have the same arithmetic once they are unpacked, and so share their tiles.
constexpr Form unpacked_form(const Form& f) {
  const int shortest = kHasShortSums ? (is_wide(f) ? kTrellisLevelBits : 4) : kDotBits;
  return {f.level_bits < shortest ? shortest : f.level_bits, f.grid == Grid::kFactors ? Grid::kScale : f.grid, f.span};
}

struct Strip {
  Channels panels[kWideTileVectors / kPanelVectors];
};

// A panel past the last channel repeats the first one, and its result is dropped.
Strip strip_at(const PackedWeight& weight, int64_t first_channel, int vectors) {
  Strip strip{};
  for (int i = 0; i < vectors / kPanelVectors; ++i) {
    const int64_t channel = first_channel + i * kPanel;
    strip.panels[i] = channels_at(weight, channel < weight.format.n ? channel : first_channel);
  }
  return strip;
}

// Adds all blocks of several strips, whose totals follow each other.
template <Form F, int Rows>
void add_streams(const Format& f, const Strip* strips, int count, const ActivationBlock* x, Floats* __restrict totals) {
  constexpr int vectors = kPanelVectors;  // a panel's bytes are one sequence, which is fetched ahead
  const Table table(f);
  const int64_t blocks = f.blocks, group_blocks = f.group_blocks;
  for (int v = 0; v < kTileVectors; v += vectors) {
    for (int64_t block = 0, group = 0, group_end = group_blocks; block < blocks; block += rotated_blocks(F)) {
      if (block == group_end) ++group, group_end += group_blocks;
      const auto add = [&](int s) ANYSHARD_INLINE {
        Packed<F, vectors> weights(table, strips[s].panels + v / kPanelVectors);
        Tile<F, Rows, vectors, kTileVectors, RowSums<Rows, vectors>>::add(weights, block, blocks, group, x,
                                                                          totals + s * Rows * kTileVectors + v);
      };
      if constexpr (Rows == 1 || kStreams == 1) {
        // Each stream has load instructions of its own. With shared ones, Zen 5 reads half as fast.
        ANYSHARD_UNROLL
        for (int s = 0; s < kStreams; ++s) {
          if (s == 0 || s < count) add(s);
        }
      } else {
        ANYSHARD_LOOP
        for (int s = 0; s < count; ++s) add(s);
      }
    }
  }
}

// The stored bytes of the next chunk. They are fetched bit by bit as the tiles run, or there would be no work to do
// while memory is read.
struct NextChunk {
  const char* first;
  int64_t panel_bytes;  // from one of the strip's panels to the next
  int64_t bytes;        // of each panel
  int64_t step;         // how many to fetch at a time
  int64_t fetched = 0;

  template <int Panels>
  ANYSHARD_INLINE void fetch() {
    for (const int64_t end = least(fetched + step, bytes); fetched < end; fetched += 64) {
      for (int i = 0; i < Panels; ++i) prefetch_far(first, i * panel_bytes + fetched);
    }
  }
};

template <Form F, int Rows, template <int, int> class Sums = ChunkSums>
__attribute__((noinline)) void add_chunk(const Chunk& chunk, int64_t blocks, const ActivationBlock* x,
                                         NextChunk& next_chunk, Floats* __restrict totals) {
  constexpr int vectors = tile_vectors(F);
  Unpacked<F, vectors> weights{chunk};
  NextChunk next = next_chunk;
  for (int64_t block = 0; block < blocks; block += rotated_blocks(F)) {
    if (block % kWideBlocks == 0) next.fetch<vectors / kPanelVectors>();
    // No registers are left for these totals, and the compiler would copy them to the stack.
    if constexpr (is_wide(F)) asm("" : "+r"(totals));
    Tile<F, Rows, vectors, vectors, Sums<Rows, vectors>>::add(weights, block, blocks, 0, x, totals);
  }
  next_chunk.fetched = next.fetched;
}

// What is compiled for one form. The arrays have an entry for each number of rows.
struct FormKernels {
  decltype(&unpack<kForms[0]>) unpack_vector;
  decltype(&add_streams<kForms[0], 1>) streams[kWideStreamRows];
  decltype(&add_chunk<kForms[0], 1>) tiles[kWideTileRows];
};

template <Form F, int... Few, int... Many>
constexpr FormKernels kernels_of(std::integer_sequence<int, Few...>, std::integer_sequence<int, Many...>) {
  return {unpack<F>, {add_streams<F, Few + 1>...}, {add_chunk<unpacked_form(F), Many + 1>...}};
}

template <int... Index>
const FormKernels& form_kernels(int index, std::integer_sequence<int, Index...>) {
  static constexpr FormKernels all[] = {
      kernels_of<kForms[Index]>(std::make_integer_sequence<int, stream_rows(kForms[Index])>{},
                                std::make_integer_sequence<int, tile_rows(kForms[Index])>{})...};
  return all[index];
}

const FormKernels& form_kernels(const Format& f) {
  return form_kernels(f.form_index, std::make_integer_sequence<int, kFormCount>{});
}

template <bool HasWinograd>
Tiling tiling_of(const Matmul& p) {
  const Format& f = p.weight.format;
  if (const int few = stream_rows(f); p.m <= few) return {few, few, ceil_div(f.n, kStreams * kTileVectors * kLanes)};
  const bool is_winograd = HasWinograd && is_bounded(f);
  // As even as can be, so that the last tile or band is not a small one.
  const int64_t rows = ceil_div(p.m, ceil_div(p.m, is_winograd ? kWinogradRows : tile_rows(f)));
  // Threads that have a band each keep their rows in their own caches, so long bands come at least in twos.
  const int64_t tiles = ceil_div(p.m, rows),
                bands = ceil_div(tiles, (p.m > kBandRows ? kBandRows : kShortBandRows) / rows);
  return {rows, rows * ceil_div(tiles, bands), ceil_div(f.n, tile_vectors(f) * kLanes), is_winograd};
}

// The totals of a strip's channels, as [row][vector].
template <int Vectors>
struct Totals {
  const Matmul& p;
  int64_t first_channel;

  ANYSHARD_INLINE int64_t channels() const { return least(Vectors * kLanes, p.weight.format.n - first_channel); }

  ANYSHARD_INLINE void start(int64_t rows, Floats* totals) const {
    for (int64_t row = 0; row < rows; ++row, totals += Vectors) {
      for (int v = 0; v < Vectors; ++v) totals[v] = Floats{};
      if (p.bias) __builtin_memcpy(totals, p.bias + first_channel, channels() * sizeof(float));
      asm("" : "+r"(totals));  // or the loop becomes a call to memset
    }
  }

  ANYSHARD_INLINE void finish(int64_t first_row, int64_t rows, const Floats* totals) const {
    const int64_t count = channels();
    for (int64_t row = 0; row < rows; ++row, totals += Vectors) {
      const int64_t at = (first_row + row) * p.out_stride + first_channel;
      if (p.is_bfloat16) {
        const float* sums = reinterpret_cast<const float*>(totals);
        for (int64_t i = 0; i < count; ++i) static_cast<uint16_t*>(p.out)[at + i] = to_bfloat16(sums[i]);
      } else if (float* out = static_cast<float*>(p.out) + at; count == Vectors * kLanes) {
        for (int v = 0; v < Vectors; ++v) store(out + v * kLanes, totals[v]);
      } else {
        __builtin_memcpy(out, totals, count * sizeof(float));
      }
    }
  }
};

void multiply_few_rows(const Matmul& p, int64_t task) {
  const Format& f = p.weight.format;
  const auto strip_of = [&](int s) {
    return Totals<kTileVectors>{p, (task + s * p.tiling.tasks_per_band) * kTileVectors * kLanes};
  };
  Strip strips[kStreams];
  Floats totals[kStreams * kWideStreamRows * kTileVectors];
  int count = 0;
  do {
    strips[count] = strip_at(p.weight, strip_of(count).first_channel, kTileVectors);
    strip_of(count).start(p.m, totals + count * p.m * kTileVectors);
  } while (++count < kStreams && strip_of(count).first_channel < f.n);
  form_kernels(f).streams[p.m - 1](f, strips, count, p.activations, totals);
  for (int s = 0; s < count; ++s) strip_of(s).finish(0, p.m, totals + s * p.m * kTileVectors);
}

void fill_chunk(const Format& f, const Strip& strip, int64_t begin, int64_t end, Chunk& chunk) {
  const int vectors = tile_vectors(f);
  for (int v = 0; v < vectors; ++v) {
    const auto [codes, scales] = strip.panels[v / kPanelVectors];
    const int lane = v % kPanelVectors * kLanes;
    form_kernels(f).unpack_vector(f, {codes + lane, scales + lane}, begin, end, vectors, chunk.levels + v,
                                  chunk.scales + v);
  }
  for (int64_t at = 0; at < (end - begin) * parts_of(f) * kQuads * vectors; at += 2 * vectors) {
    for (int v = 0; v < vectors; ++v) arrange_quads(chunk.levels[at + v], chunk.levels[at + vectors + v]);
  }
}

// After a strip's last chunk, this thread is likely to take the next strip.
NextChunk chunk_after(const Format& f, const Strip& strip, int64_t begin, int64_t end, int64_t tiles) {
  const int64_t block_bytes = f.bits * kPanel * sizeof(uint32_t), panel_bytes = f.blocks * block_bytes;
  const int64_t offset = end < f.blocks ? end * block_bytes : tile_vectors(f) / kPanelVectors * panel_bytes;
  const int64_t bytes = least(chunk_blocks(f), end < f.blocks ? f.blocks - end : f.blocks) * block_bytes;
  return {reinterpret_cast<const char*>(reinterpret_cast<uintptr_t>(strip.panels[0].codes) + offset), panel_bytes,
          bytes, bytes ? ceil_div(bytes, tiles * ceil_div(end - begin, kWideBlocks)) : 0};
}

template <int Vectors, bool IsWinograd = false>
void multiply_band(const Matmul& p, int64_t band, int64_t task) {
  const Format& f = p.weight.format;
  const int64_t first_row = band * p.tiling.band_rows, rows = least(p.tiling.band_rows, p.m - first_row);
  const Totals<Vectors> output{p, task * Vectors * kLanes};
  const Strip strip = strip_at(p.weight, output.first_channel, Vectors);
  Floats totals[kBandRows * Vectors];
  Chunk chunk;
  int64_t begin = 0;
  do {
    const int64_t end = least(begin + chunk_blocks(f), f.blocks);
    fill_chunk(f, strip, begin, end, chunk);
    if constexpr (IsWinograd) prepare_for_winograd(chunk, end - begin);
    NextChunk next = chunk_after(f, strip, begin, end, ceil_div(rows, p.tiling.tile_rows));
    for (int64_t row = 0; row < rows; row += p.tiling.tile_rows) {
      const int64_t count = least(p.tiling.tile_rows, rows - row);
      const ActivationBlock* x = p.activations + (first_row + row) * f.blocks + begin * count;
      if (begin == 0) output.start(count, totals + row * Vectors);
      if constexpr (IsWinograd) {
        constexpr Form kForm = unpacked_form({kTrellisLevelBits, Grid::kScale, Span::kWideGroup});
        specialize<kWinogradRows>(count, [&](auto own) ANYSHARD_INLINE {
          add_chunk<kForm, own, WinogradSums>(chunk, end - begin, x, next, totals + row * Vectors);
        });
      } else {
        form_kernels(f).tiles[count - 1](chunk, end - begin, x, next, totals + row * Vectors);
      }
      // Now, so that the next tile runs while these stores miss the cache.
      if (end == f.blocks) output.finish(first_row + row, count, totals + row * Vectors);
    }
    begin = end;
  } while (begin < f.blocks);
}

template <bool HasWinograd>
void multiply(const Matmul& p, int64_t band, int64_t task) {
  if (p.m <= stream_rows(p.weight.format)) return multiply_few_rows(p, task);
  if constexpr (HasWinograd) {
    if (p.tiling.is_winograd) return multiply_band<kWideTileVectors, true>(p, band, task);
  }
  (has_wide_tile(p.weight.format) ? multiply_band<kWideTileVectors> : multiply_band<kTileVectors>)(p, band, task);
}

}  // namespace
}  // namespace anyshard
