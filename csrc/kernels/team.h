// Keeps a pool's threads for many rounds of tasks.
//
// The calling thread leads: it posts each round, works on it, and waits for the tasks alone. So a helper that the
// system has set aside, as for another program, holds up nobody unless it has a task.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <vector>

namespace anyshard {

// The signature of libtorch's torch_parallel_for.
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain,
                                void (*body)(int64_t begin, int64_t end, void* context), void* context);

class Team {
 public:
  // Calls `leader` on this thread, with up to `threads - 1` helpers from the pool. It may throw; tasks must not.
  static void gather(ParallelFor pool, int64_t threads, const std::function<void(Team&)>& leader);

  explicit Team(int64_t threads) : parts_(threads), asleep_(threads), threads_(threads) {}

  // Works on each round until the team is dismissed, and sleeps if none comes for a while. Helpers count from 1.
  void help(int64_t thread);
  void dismiss();
  // Leaves later rounds to the first threads.
  void limit(int64_t threads) { threads_.store(threads, std::memory_order_relaxed); }

  // Runs task(0) ... task(count - 1). A thread claims at least `batch` at a time.
  template <class Task>
  void run(int64_t count, int64_t batch, const Task& task) {
    const auto run_range = [](const void* erased, int64_t first, int64_t last) {
      for (; first < last; ++first) (*static_cast<const Task*>(erased))(first);
    };
    if (count <= batch || threads() == 1) return run_range(&task, 0, count);
    post(count, batch, run_range, &task);
  }

  int64_t threads() const { return threads_.load(std::memory_order_relaxed); }

 private:
  using RunRange = void (*)(const void* task, int64_t first, int64_t last);

  // One thread's part of a round, so that it reads long runs of memory. Threads that are done help with the others'.
  // Tasks are numbered across all rounds, so a helper that is late cannot mistake one round for another.
  struct alignas(64) Part {
    std::atomic<int64_t> next{0}, end{0};
  };

  void post(int64_t count, int64_t batch, RunRange run_range, const void* task);
  void work(int64_t thread);
  void sleep(int64_t thread, int64_t seen);
  void wake(int64_t threads);

  std::vector<Part> parts_;
  std::vector<std::atomic<int32_t>> asleep_;  // futexes: with a mutex, waking could wait for a descheduled helper
  std::atomic<int64_t> threads_;
  alignas(64) std::atomic<int64_t> posted_{0}, batch_{1};
  std::atomic<bool> is_dismissed_{false};
  // Of the running round. They may be read by a thread that holds one of its tasks.
  int64_t begin_ = 0;
  RunRange run_range_ = nullptr;
  const void* task_ = nullptr;
  alignas(64) std::atomic<int64_t> done_{0};
};

}  // namespace anyshard
