#include "team.h"

#include <algorithm>
#include <chrono>
#include <exception>
#include <stdexcept>
#include <thread>

#include "relax.h"

namespace anyshard {
namespace {

// Spins at first. Then it yields, as the thread that it waits for may need this core, and at last it sleeps.
class Backoff {
 public:
  void wait() {
    constexpr int kSpins = 1000, kYields = 5000;
    if (rounds_ < kSpins) {
      relax();
    } else if (rounds_ < kSpins + kYields) {
      std::this_thread::yield();
    } else {
      return std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
    ++rounds_;
  }

 private:
  int rounds_ = 0;
};

}  // namespace

void Team::gather(ParallelFor pool, int64_t threads, const std::function<void(Team&)>& leader) {
  Team team(threads);
  std::exception_ptr error;
  // The pool gives the start of a range to the calling thread.
  auto enter = [&](int64_t begin) {
    if (begin > 0) return team.help(begin);
    try {
      leader(team);
    } catch (const std::exception&) {
      error = std::current_exception();
    }
    team.is_dismissed_ = true;
  };
  const auto body = [](int64_t begin, int64_t, void* context) { (*static_cast<decltype(enter)*>(context))(begin); };
  if (pool(0, threads, 1, body, &enter) != 0) throw std::runtime_error("torch's thread pool failed to run a kernel");
  if (error) std::rethrow_exception(error);
}

void Team::post(int64_t count, int64_t batch, RunRange run_range, const void* task) {
  begin_ = posted_.load(std::memory_order_relaxed);
  run_range_ = run_range;
  task_ = task;
  batch_.store(batch, std::memory_order_relaxed);
  for (int64_t thread = 0; thread < threads_; ++thread) {
    parts_[thread].next.store(begin_ + count * thread / threads_, std::memory_order_relaxed);
    parts_[thread].end.store(begin_ + count * (thread + 1) / threads_, std::memory_order_release);
  }
  const int64_t end = begin_ + count;
  posted_.store(end, std::memory_order_release);
  work(0);
  for (Backoff backoff; done_.load(std::memory_order_acquire) < end;) backoff.wait();
}

void Team::help(int64_t thread) {
  int64_t seen = 0;
  for (Backoff backoff; !is_dismissed_.load(std::memory_order_relaxed); backoff.wait()) {
    if (const int64_t posted = posted_.load(std::memory_order_acquire); posted != seen) {
      seen = posted;
      work(thread);
      backoff = {};
    }
  }
}

void Team::work(int64_t thread) {
  int64_t finished = 0;
  for (int64_t offset = 0; offset < threads_; ++offset) {
    Part& part = parts_[(thread + offset) % threads_];
    const int64_t end = part.end.load(std::memory_order_acquire);
    for (int64_t first = part.next.load(std::memory_order_relaxed); first < end;) {
      const int64_t last = std::min(end, first + batch_.load(std::memory_order_relaxed) + (end - first) / 8);
      if (!part.next.compare_exchange_weak(first, last, std::memory_order_relaxed)) continue;
      run_range_(task_, first - begin_, last - begin_);
      finished += last - first;
      first = part.next.load(std::memory_order_relaxed);
    }
  }
  if (finished > 0) done_.fetch_add(finished, std::memory_order_release);
}

}  // namespace anyshard
