#include "driver.h"

#include <atomic>
#include <memory>
#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace anyshard {

extern const Kernels kPortable, kAvx2, kAvxVnni, kAvx512Vnni, kNeonDot;

namespace {

// Runs task(0) ... task(count - 1). Threads claim `batch` tasks at a time, so a slow core holds up nobody.
template <class Task>
void run_tasks(ParallelFor parallel_for, int64_t count, int64_t batch, const Task& task) {
  std::atomic<int64_t> next{0};
  auto work = [&] {
    for (int64_t first; (first = next.fetch_add(batch, std::memory_order_relaxed)) < count;) {
      for (int64_t i = first; i < least(first + batch, count); ++i) task(i);
    }
  };
  if (count <= batch) return work();
  const auto body = [](int64_t, int64_t, void* context) { (*static_cast<decltype(work)*>(context))(); };
  if (parallel_for(0, ceil_div(count, batch), 1, body, &work) != 0) {
    throw std::runtime_error("torch's thread pool failed to run a kernel");
  }
}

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

void Engine::multiply(Product p) const {
  if (p.m == 0 || p.format.n == 0) return;
  const std::unique_ptr<ActivationBlock[]> scratch(new ActivationBlock[p.m * p.format.blocks]);
  p.activations = scratch.get();
  const int64_t blocks = p.format.blocks + 1;  // never zero
  run_tasks(parallel_for, ceil_div(p.m, kernels->tile_rows), ceil_div(256, blocks),
            [&](int64_t tile) { kernels->quantize_tile(p, tile); });

  // A batch is a long run of memory for the prefetcher, and still a small part of the whole.
  const int64_t strips = ceil_div(p.format.n, kernels->strip_channels);
  const int64_t batch = least(ceil_div(2048, blocks), ceil_div(strips, 16));
  run_tasks(parallel_for, ceil_div(p.m, kernels->band_rows) * strips, batch,
            [&](int64_t task) { kernels->multiply(p, task / strips, task % strips); });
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
