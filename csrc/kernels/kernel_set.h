// Picks the kernels for this CPU, and spreads their work over torch's thread pool or one of our own.
#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "kernels.h"
#include "pool.h"
#include "team.h"

namespace anyshard {

constexpr int64_t kMaxThreads = 4096;

// Runs task(0) ... task(count - 1). Each thread claims a part of what is left, and at least `batch` tasks: long
// runs of memory at first, and short ones at the end, so that a slow core holds up nobody.
template <class Task>
void run_tasks(ParallelFor parallel_for, int64_t count, int64_t batch, const Task& task) {
  std::atomic<int64_t> next{0};
  // The pool gives each thread an equal part of a range, whose length tells about how many threads there are.
  auto work = [&](int64_t threads) {
    for (int64_t first = next.load(std::memory_order_relaxed); first < count;) {
      const int64_t last = least(count, first + batch + (count - first) / (2 * threads));
      if (!next.compare_exchange_weak(first, last, std::memory_order_relaxed)) continue;
      for (; first < last; ++first) task(first);
      first = next.load(std::memory_order_relaxed);
    }
  };
  if (count <= batch) return work(1);
  const int64_t tickets = ceil_div(count, batch);
  auto enter = [&](int64_t length) { work(ceil_div(tickets, length)); };
  const auto body = [](int64_t begin, int64_t end, void* context) {
    (*static_cast<decltype(enter)*>(context))(end - begin);
  };
  if (parallel_for(0, tickets, 1, body, &enter) != 0) {
    throw std::runtime_error("torch's thread pool failed to run a kernel");
  }
}

// Throws unless the kernels can work with these sizes.
Format make_format(int64_t n, int64_t k, int64_t lead, const Form& form, int64_t group_blocks,
                   std::span<const uint8_t> table = {});

// The numbers of elements in a packed weight's arrays.
int64_t code_count(const Format& format);
int64_t scale_count(const Format& format);
int64_t column_scale_count(const Format& format);

// The weight of the same format that starts this many panels later.
PackedWeight skip_panels(PackedWeight weight, int64_t panels);

// Row i of the output is row rows[i] of x, times the weight of expert experts[i]. Each expert's rows should be
// neighbours, so that they share one pass over its weight.
struct GroupedMatmul {
  PackedWeight weights;   // that of the first expert, which the others follow in memory
  int64_t stored_panels;  // from one expert's codes and scales to the next's
  const float* x;
  std::span<const int64_t> rows, experts;
  float* out;
  int64_t out_stride;
};

// Appends one for each run of rows that have the same expert.
void append_matmuls(const GroupedMatmul& product, std::vector<Matmul>& matmuls);

// One instruction set's kernels, with the threads that run them. With no pool of either kind, that is the caller alone.
struct KernelSet {
  const Kernels* kernels;
  ParallelFor parallel_for = nullptr;  // torch's pool
  std::shared_ptr<Pool> pool = nullptr;
  Team* team = nullptr;  // within `with_team`

  // The same kernels, on a new pool of their own.
  KernelSet with_threads(int64_t count) const;
  // Calls `work` with a set that keeps up to this many threads for all its rounds of tasks.
  void with_team(int64_t threads, const std::function<void(const KernelSet&)>& work) const;

  template <class Task>
  void run(int64_t count, int64_t batch, const Task& task) const {
    if (team) return team->run(count, batch, task);
    if (parallel_for) return run_tasks(parallel_for, count, batch, task);
    with_team(kMaxThreads, [&](const KernelSet& own) { own.team->run(count, batch, task); });
  }

  // The threads share the work of all the matmuls, and so are woken no more often than for one.
  void multiply(std::span<Matmul> matmuls) const;
  void multiply(Matmul matmul) const { multiply(std::span<Matmul>(&matmul, 1)); }
  void multiply_grouped(const GroupedMatmul& product) const;
  void multiply_wide(const WideProduct& product) const;
  void rotate(const Rotation& rotation) const;
  // Chooses the scales, and the codes of a trellis.
  void fit(const Encoding& encoding) const;
  // Chooses the uniform codes for the given scales.
  void encode(const Encoding& encoding) const;
  void pack(const Packing& packing) const;
  void decode(const Decoding& decoding) const;
  void feed_back(const Feedback& feedback) const;
};

// The kernels of each instruction set that this CPU has, fastest first.
std::vector<std::pair<std::string, const Kernels*>> supported_kernels();

}  // namespace anyshard
