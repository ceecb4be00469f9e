#include "kernel_set.h"

#include <memory>

#include "checks.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace anyshard {

extern const Kernels kPortable, kAvx2, kAvxVnni, kAvx512Vnni, kNeonDot;

namespace {

#if defined(__x86_64__)
// Older compilers' __builtin_cpu_supports does not know this one.
bool has_avx_vnni() {
  unsigned a, b, c, d;
  return __builtin_cpu_supports("avx2") && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 4 & 1);
}
#elif defined(__aarch64__) && defined(__linux__)
bool has_dot_product() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#elif defined(__aarch64__)
bool has_dot_product() { return true; }  // every Arm Mac has it
#endif

// Where a row's first block lies among m rows of activations, and the step to its next.
struct RowPlace {
  int64_t first, step;
};

RowPlace place_of(int64_t row, int64_t m, int64_t blocks, int tile_rows) {
  const int64_t tile_start = row / tile_rows * tile_rows;
  return {tile_start * blocks + row - tile_start, least(tile_rows, m - tile_start)};
}

constexpr int64_t kBlocksToCopy = 4096;  // that are worth waking a thread for

// Short rows make short tasks, so a thread claims more of them at a time.
int64_t tile_batch(int64_t blocks) { return ceil_div(256, blocks + 1); }
int64_t strip_batch(int64_t blocks) { return ceil_div(128, blocks + 1); }

}  // namespace

Format make_format(int64_t n, int64_t k, int64_t lead, int bits, int64_t group_blocks, bool zero_point) {
  require(is_size(n) && is_size(k) && is_size(lead), "a weight's size is negative or too large");
  require(1 <= bits && bits <= 8, "bits must be from 1 to 8");
  require(group_blocks >= 1, "a group needs at least one block");
  const int64_t blocks = ceil_div(lead + k, kBlock);
  // Every group that is longer than the row means the same, and a very long one could overflow.
  return {n, k, lead, blocks, least(group_blocks, blocks + 1), bits, zero_point};
}

int64_t code_count(const Format& f) { return checked_product({ceil_div(f.n, kPanel), f.blocks, f.bits, kPanel}); }

int64_t scale_count(const Format& f) {
  return checked_product({ceil_div(f.n, kPanel), group_count(f), group_stride(f.zero_point)});
}

void KernelSet::multiply(std::span<Matmul> matmuls) const {
  const Matmul& first = matmuls.front();
  const int64_t rows = first.m, blocks = first.weight.format.blocks;
  const auto strips_of = [&](const Matmul& each) { return ceil_div(each.weight.format.n, kernels->strip_channels); };
  int64_t strips = 0;
  for (const Matmul& each : matmuls) strips += strips_of(each);
  if (rows == 0 || strips == 0) return;

  const std::unique_ptr<ActivationBlock[]> workspace(new ActivationBlock[checked_product({rows, blocks})]);
  for (Matmul& each : matmuls) each.activations = workspace.get();
  run_tasks(parallel_for, ceil_div(rows, kernels->tile_rows), tile_batch(blocks),
            [&](int64_t tile) { kernels->quantize_tile(first, tile); });
  run_tasks(parallel_for, ceil_div(rows, kernels->band_rows) * strips, strip_batch(blocks), [&](int64_t task) {
    int64_t strip = task % strips;
    const Matmul* matmul = matmuls.data();
    for (; strip >= strips_of(*matmul); ++matmul) strip -= strips_of(*matmul);
    kernels->multiply(*matmul, task / strips, strip);
  });
}

void KernelSet::multiply_grouped(const GroupedMatmul& p) const {
  const Format& f = p.weights.format;
  const int64_t count = std::ssize(p.rows), strips = ceil_div(f.n, kernels->strip_channels);
  const int tile_rows = kernels->tile_rows;
  if (count == 0 || strips == 0) return;

  // Each row of x is rounded once, however many experts read it.
  const std::unique_ptr<ActivationBlock[]> rounded(new ActivationBlock[checked_product({p.x_rows, f.blocks})]);
  const Matmul input{.weight = p.weights,
                     .bias = nullptr,
                     .is_bfloat16 = false,
                     .x = p.x,
                     .m = p.x_rows,
                     .out = nullptr,
                     .out_stride = f.n,
                     .activations = rounded.get()};
  run_tasks(parallel_for, ceil_div(p.x_rows, tile_rows), tile_batch(f.blocks),
            [&](int64_t tile) { kernels->quantize_tile(input, tile); });

  // A band is some neighbouring rows of one expert, with a copy of their activations.
  const std::unique_ptr<ActivationBlock[]> copies(new ActivationBlock[checked_product({count, f.blocks})]);
  std::vector<Matmul> bands;
  std::vector<int64_t> band_starts;
  for (int64_t i = 0; i < count; ++i) {
    if (i == 0 || p.experts[i] != p.experts[i - 1] || bands.back().m == kernels->band_rows) {
      Matmul& band = bands.emplace_back(input);
      band.weight.codes += p.experts[i] * code_count(f);
      band.weight.scales += p.experts[i] * scale_count(f);
      band.m = 0;
      band.out = p.out + i * f.n;
      band.activations = copies.get() + i * f.blocks;
      band_starts.push_back(i);
    }
    ++bands.back().m;
  }
  const int64_t band_batch = ceil_div(kBlocksToCopy, f.blocks * count / std::ssize(bands) + 1);
  run_tasks(parallel_for, std::ssize(bands), band_batch, [&](int64_t index) {
    const Matmul& band = bands[index];
    for (int64_t row = 0; row < band.m; ++row) {
      const RowPlace from = place_of(p.rows[band_starts[index] + row], p.x_rows, f.blocks, tile_rows);
      const RowPlace to = place_of(row, band.m, f.blocks, tile_rows);
      for (int64_t block = 0; block < f.blocks; ++block) {
        band.activations[to.first + block * to.step] = rounded[from.first + block * from.step];
      }
    }
  });
  run_tasks(parallel_for, std::ssize(bands) * strips, strip_batch(f.blocks),
            [&](int64_t task) { kernels->multiply(bands[task / strips], 0, task % strips); });
}

void KernelSet::multiply_wide(const WideProduct& p) const {
  const int64_t batch = ceil_div(1 << 15, p.k + 1);
  run_tasks(parallel_for, p.n, batch, [&](int64_t channel) { kernels->multiply_wide(p, channel); });
}

void KernelSet::fit(const Encoding& e) const {
  run_tasks(parallel_for, ceil_div(e.format.n, kPanel), 1, [&](int64_t i) { kernels->fit_panel(e, i); });
}

void KernelSet::encode(const Encoding& e) const {
  run_tasks(parallel_for, ceil_div(e.format.n, kPanel), 1, [&](int64_t i) { kernels->encode_panel(e, i); });
}

std::vector<std::pair<std::string, const Kernels*>> supported_kernels() {
  std::vector<std::pair<std::string, const Kernels*>> found;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw")) {
    found.emplace_back("avx512_vnni", &kAvx512Vnni);
  }
  if (has_avx_vnni()) found.emplace_back("avx_vnni", &kAvxVnni);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.emplace_back("avx2", &kAvx2);
#elif defined(__aarch64__)
  if (has_dot_product()) found.emplace_back("neon_dot", &kNeonDot);
#endif
  found.emplace_back("portable", &kPortable);
  return found;
}

}  // namespace anyshard
