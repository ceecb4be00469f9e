#include "team.h"

#include <algorithm>
#include <chrono>
#include <exception>
#include <stdexcept>
#include <thread>
#include <utility>

#include "relax.h"

namespace anyshard {
namespace {

// Spins at first. Then it yields, as the thread that it waits for may need this core.
class Backoff {
 public:
  // Returns false once it is time to sleep instead.
  bool wait() {
    constexpr int kSpins = 1000;
    constexpr std::chrono::milliseconds kPatience(2);
    if (spins_ < kSpins) {
      relax();
      if (++spins_ == kSpins) deadline_ = Clock::now() + kPatience;
      return true;
    }
    if (Clock::now() > deadline_) return false;
    std::this_thread::yield();
    return true;
  }

 private:
  using Clock = std::chrono::steady_clock;

  int spins_ = 0;
  Clock::time_point deadline_;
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
    team.dismiss();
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
  const int64_t active = threads();
  for (int64_t thread = 0; thread < active; ++thread) {
    parts_[thread].next.store(begin_ + count * thread / active, std::memory_order_relaxed);
    parts_[thread].end.store(begin_ + count * (thread + 1) / active, std::memory_order_release);
  }
  const int64_t end = begin_ + count;
  posted_ = end;
  wake(active);
  work(0);
  for (Backoff backoff; done_.load(std::memory_order_acquire) < end;) {
    if (!backoff.wait()) std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
}

void Team::dismiss() {
  is_dismissed_ = true;
  wake(std::ssize(asleep_));
}

void Team::help(int64_t thread) {
  int64_t seen = 0;
  for (Backoff backoff; !is_dismissed_.load(std::memory_order_relaxed);) {
    const int64_t posted = posted_.load(std::memory_order_acquire);
    if (std::exchange(seen, posted) != posted && thread < threads()) {
      work(thread);
      backoff = {};
    } else if (!backoff.wait()) {
      sleep(thread, seen);
    }
  }
}

// The helper sets its flag and then looks for news, and the leader does the reverse. These accesses are sequentially
// consistent, so at least one of the two sees the other's.
void Team::sleep(int64_t thread, int64_t seen) {
  asleep_[thread] = 1;
  if (posted_ == seen && !is_dismissed_) asleep_[thread].wait(1);
  asleep_[thread] = 0;
}

void Team::wake(int64_t threads) {
  for (int64_t thread = 1; thread < threads; ++thread) {
    if (asleep_[thread] && asleep_[thread].exchange(0)) asleep_[thread].notify_one();
  }
}

void Team::work(int64_t thread) {
  const int64_t active = threads();
  int64_t finished = 0;
  for (int64_t offset = 0; offset < active; ++offset) {
    Part& part = parts_[(thread + offset) % active];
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
