#include "kernel_set.h"

#include <algorithm>
#include <memory>
#include <tuple>

#include "checks.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace anyshard {

extern const Kernels kPortable, kAvx2, kAvxVnni, kAvx512Vnni, kAvx512Winograd, kNeonDot, kNeonI8mm;

namespace {

#if defined(ANYSHARD_HAS_AVX_VNNI)
// Older compilers' __builtin_cpu_supports does not know this one.
bool has_avx_vnni() {
  unsigned a, b, c, d;
  return __builtin_cpu_supports("avx2") && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 4 & 1);
}
#elif defined(__aarch64__) && defined(__linux__)
[[maybe_unused]] bool has_dot_product() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
[[maybe_unused]] bool has_i8mm() { return getauxval(AT_HWCAP2) & HWCAP2_I8MM; }
#elif defined(__aarch64__)
[[maybe_unused]] bool has_dot_product() { return true; }  // every Arm Mac has it
[[maybe_unused]] bool has_i8mm() { return false; }        // Apple's first lacks it
#endif

// One round of tasks, in which each band of each matmul has some.
class BandTasks {
 public:
  struct Task {
    const Matmul& matmul;
    int64_t band, index;
  };

  explicit BandTasks(int64_t matmuls) { bands_.reserve(matmuls); }

  void add(const Matmul& matmul, int64_t band, int64_t tasks) {
    bands_.push_back({&matmul, band, count_});
    count_ += tasks;
  }

  int64_t count() const { return count_; }

  Task operator[](int64_t task) const {
    const Band& band = std::ranges::upper_bound(bands_, task, {}, &Band::first_task)[-1];
    return {*band.matmul, band.index, task - band.first_task};
  }

 private:
  struct Band {
    const Matmul* matmul;
    int64_t index, first_task;
  };

  std::vector<Band> bands_;
  int64_t count_ = 0;
};

// Whether a product's rounded activations are those of the one before it, as for the queries, keys and values.
bool shares_activations(const Matmul& a, const Matmul& b) {
  const PackedWeight &v = a.weight, &w = b.weight;
  const Format &f = v.format, &g = w.format;
  const auto rounding = [](const Format& each) {
    return std::tuple(each.k, each.lead, each.span, has_shared_zero(each) ? each.level_bits : 0);
  };
  const auto rows = [](const Matmul& p) { return std::tuple(p.x, p.x_rows, p.m, p.is_bfloat16, p.tiling.tile_rows); };
  if (rows(a) != rows(b) || rounding(f) != rounding(g) || v.column_order != w.column_order) return false;
  if (!v.column_scales || !w.column_scales) return v.column_scales == w.column_scales;
  return std::equal(v.column_scales, v.column_scales + column_scale_count(f), w.column_scales);
}

// Short rows make short tasks, so a thread claims more of them at a time.
int64_t tile_batch(int64_t blocks) { return ceil_div(256, blocks + 1); }
int64_t strip_batch(const Matmul& p) {
  const int64_t panels = ceil_div(p.weight.format.n, kPanel * (p.tiling.tasks_per_band + 1));
  return ceil_div(128, p.weight.format.blocks * panels * least(p.m, 8) + 1);
}

}  // namespace

Format make_format(int64_t n, int64_t k, int64_t lead, const Form& form, int64_t group_blocks,
                   std::span<const uint8_t> table) {
  require(is_size(n) && is_size(k) && is_size(lead), "a weight's size is negative or too large");
  const int index = static_cast<int>(std::ranges::find(kForms, form) - kForms);
  require(index < kFormCount, "no kernel is built for this number of bits with these scales and levels");
  require(group_blocks >= 1, "a group needs at least one block");
  const int64_t own_blocks = has_factors(form) ? kFactorBlocks : is_wide(form) ? kWideBlocks : 1;
  require(group_blocks == own_blocks || (own_blocks == 1 && form.span == Span::kBlock),
          "these scales and levels need groups of another size");
  require(!is_wide(form) || lead == 0, "wide groups cannot be divided");
  require(std::ssize(table) == (form.levels == Levels::kCodes ? 0 : 1 << form.bits), "each code needs one level");
  require(std::ranges::all_of(table, [&](int level) { return level >> form.level_bits == 0; }), "a level is too large");

  const int64_t unit = is_wide(form) ? kWideBlocks / 2 : 1, blocks = ceil_div(lead + k, unit * kBlock) * unit;
  // Every group that is longer than the row means the same, and a very long one could overflow.
  Format format{form, index, n, k, lead, blocks, least(group_blocks, blocks + kFactorBlocks), {}};
  std::ranges::copy(table, format.table);
  return format;
}

int64_t code_count(const Format& f) { return checked_product({ceil_div(f.n, kPanel), f.blocks, f.bits, kPanel}); }

int64_t scale_count(const Format& f) {
  return checked_product({ceil_div(f.n, kPanel), group_count(f), group_stride(f)});
}

int64_t column_scale_count(const Format& f) { return f.blocks * kBlock; }

PackedWeight skip_panels(PackedWeight weight, int64_t panels) {
  const Format& f = weight.format;
  weight.codes += panels * f.blocks * f.bits * kPanel;
  weight.scales += panels * group_count(f) * group_stride(f);
  return weight;
}

void append_matmuls(const GroupedMatmul& p, std::vector<Matmul>& matmuls) {
  const Format& f = p.weights.format;
  for (int64_t i = 0; i < std::ssize(p.rows); ++i) {
    if (i == 0 || p.experts[i] != p.experts[i - 1]) {
      PackedWeight weight = skip_panels(p.weights, p.experts[i] * p.stored_panels);
      if (weight.column_scales) weight.column_scales += p.experts[i] * column_scale_count(f);
      if (weight.column_order) weight.column_order += p.experts[i] * f.k;
      matmuls.push_back({.weight = weight,
                         .bias = nullptr,
                         .is_bfloat16 = false,
                         .x = p.x,
                         .m = 0,
                         .out = p.out + i * p.out_stride,
                         .out_stride = p.out_stride,
                         .x_rows = &p.rows[i]});
    }
    ++matmuls.back().m;
  }
}

KernelSet KernelSet::with_threads(int64_t count) const {
  require(1 <= count && count <= kMaxThreads, "the number of threads is impossible");
  return {.kernels = kernels, .pool = std::make_shared<Pool>(count)};
}

void KernelSet::with_team(int64_t threads, const std::function<void(const KernelSet&)>& work) const {
  const auto leader = [&](Team& own) { work({.kernels = kernels, .team = &own}); };
  if (pool) return pool->lead(threads, leader);
  if (parallel_for) return Team::gather(parallel_for, threads, leader);
  Team alone(1);
  leader(alone);
}

void KernelSet::multiply(std::span<Matmul> matmuls) const {
  std::vector<int64_t> first_block(matmuls.size());  // of each one's activations
  std::vector<bool> rounds(matmuls.size());
  int64_t all_blocks = 0, bands = 0;
  for (size_t i = 0; i < matmuls.size(); ++i) {
    Matmul& each = matmuls[i];
    each.tiling = kernels->tiling_of(each);
    bands = std::max(bands, ceil_div(each.m, each.tiling.band_rows));
    rounds[i] = i == 0 || !shares_activations(matmuls[i - 1], each);
    first_block[i] = rounds[i] ? all_blocks : first_block[i - 1];
    if (rounds[i]) all_blocks += checked_product({each.m, each.weight.format.blocks});
  }
  // Band by band. A thread then has the rows that it had in the rounds before and after, which are in its own cache.
  BandTasks tiles(matmuls.size()), strips(matmuls.size());
  for (int64_t band = 0; band < bands; ++band) {
    for (size_t i = 0; i < matmuls.size(); ++i) {
      const Tiling& tiling = matmuls[i].tiling;
      if (const int64_t rows = least(tiling.band_rows, matmuls[i].m - band * tiling.band_rows); rows > 0) {
        if (rounds[i]) tiles.add(matmuls[i], band, ceil_div(rows, tiling.tile_rows));
        strips.add(matmuls[i], band, tiling.tasks_per_band);
      }
    }
  }
  if (strips.count() == 0) return;

  const std::unique_ptr<ActivationBlock[]> workspace(new ActivationBlock[all_blocks]);
  for (size_t i = 0; i < matmuls.size(); ++i) matmuls[i].activations = workspace.get() + first_block[i];
  run(tiles.count(), tile_batch(matmuls.front().weight.format.blocks), [&](int64_t task) {
    const auto [matmul, band, tile] = tiles[task];
    kernels->quantize_tile(matmul, band * (matmul.tiling.band_rows / matmul.tiling.tile_rows) + tile);
  });
  run(strips.count(), strip_batch(matmuls.front()), [&](int64_t task) {
    const auto [matmul, band, strip] = strips[task];
    kernels->multiply(matmul, band, strip);
  });
}

void KernelSet::multiply_grouped(const GroupedMatmul& product) const {
  std::vector<Matmul> matmuls;
  append_matmuls(product, matmuls);
  multiply(matmuls);
}

void KernelSet::multiply_wide(const WideProduct& p) const {
  const int64_t batch = ceil_div(1 << 15, p.k + 1);
  run(p.n, batch, [&](int64_t channel) { kernels->multiply_wide(p, channel); });
}

void KernelSet::rotate(const Rotation& r) const {
  run(ceil_div(r.format.n, kPanel), 1, [&](int64_t i) { kernels->rotate_panel(r, i); });
}

void KernelSet::fit(const Encoding& e) const {
  run(ceil_div(e.format.n, kPanel), 1, [&](int64_t i) { kernels->fit_panel(e, i); });
}

void KernelSet::encode(const Encoding& e) const {
  run(ceil_div(e.format.n, kPanel), 1, [&](int64_t i) { kernels->encode_panel(e, i); });
}

void KernelSet::pack(const Packing& p) const {
  run(ceil_div(p.format.n, kPanel), 1, [&](int64_t i) { kernels->pack_panel(p, i); });
}

void KernelSet::decode(const Decoding& d) const {
  run(ceil_div(d.weight.format.n, kPanel), 1, [&](int64_t i) { kernels->decode_panel(d, i); });
}

void KernelSet::feed_back(const Feedback& p) const {
  run(ceil_div(p.format.n, kPanel), 1, [&](int64_t i) { kernels->feed_back_panel(p, i); });
}

std::vector<std::pair<std::string, const Kernels*>> supported_kernels() {
  std::vector<std::pair<std::string, const Kernels*>> found;
#if defined(ANYSHARD_HAS_AVX512_VNNI)
  if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw")) {
    found.emplace_back("avx512_vnni", &kAvx512Vnni);
    // Intel's cores have no pipe to spare for its additions.
    found.emplace(__builtin_cpu_is("amd") ? found.begin() : found.end(), "avx512_winograd", &kAvx512Winograd);
  }
#endif
#if defined(ANYSHARD_HAS_AVX_VNNI)
  if (has_avx_vnni()) found.emplace_back("avx_vnni", &kAvxVnni);
#endif
#if defined(ANYSHARD_HAS_AVX2)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.emplace_back("avx2", &kAvx2);
#endif
#if defined(ANYSHARD_HAS_NEON_I8MM)
  if (has_i8mm()) found.emplace_back("neon_i8mm", &kNeonI8mm);
#endif
#if defined(ANYSHARD_HAS_NEON_DOT)
  if (has_dot_product()) found.emplace_back("neon_dot", &kNeonDot);
#endif
  found.emplace_back("portable", &kPortable);
  return found;
}

}  // namespace anyshard
