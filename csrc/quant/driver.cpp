#include "driver.h"

#include <memory>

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

}  // namespace

void Engine::multiply(std::span<Product> products) const {
  const Product& p = products.front();
  const auto strips_of = [&](const Product& each) { return ceil_div(each.format.n, kernels->strip_channels); };
  const std::unique_ptr<ActivationBlock[]> scratch(new ActivationBlock[p.m * p.format.blocks]);
  int64_t strips = 0;
  for (Product& each : products) each.activations = scratch.get(), strips += strips_of(each);
  if (p.m == 0 || strips == 0) return;
  const int64_t blocks = p.format.blocks + 1;  // never zero
  run_tasks(parallel_for, ceil_div(p.m, kernels->tile_rows), ceil_div(256, blocks),
            [&](int64_t tile) { kernels->quantize_tile(p, tile); });
  run_tasks(parallel_for, ceil_div(p.m, kernels->band_rows) * strips, ceil_div(128, blocks), [&](int64_t task) {
    int64_t strip = task % strips;
    const Product* product = products.data();
    for (; strip >= strips_of(*product); ++product) strip -= strips_of(*product);
    kernels->multiply(*product, task / strips, strip);
  });
}

void Engine::fit(const Encoding& e) const {
  run_tasks(parallel_for, ceil_div(e.format.n, kPanel), 1, [&](int64_t i) { kernels->fit_panel(e, i); });
}

void Engine::encode(const Encoding& e) const {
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
