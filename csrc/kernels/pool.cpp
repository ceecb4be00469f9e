#include "pool.h"

#include <pthread.h>

#include <algorithm>
#include <memory>
#include <system_error>
#include <thread>
#include <vector>

namespace anyshard {
namespace {

// How many forks lie between the process that loaded this code and this one.
std::atomic<int> forks{0};
[[maybe_unused]] const int kCountsForks = pthread_atfork(nullptr, nullptr, [] { ++forks; });

}  // namespace

// The helpers in one process. A forked child has none of its parent's, so it must leak their crew, and not join them.
class Pool::Crew {
 public:
  explicit Crew(int64_t threads) : team_(threads), threads_(threads) {}

  ~Crew() {
    team_.dismiss();
    for (std::thread& helper : helpers_) helper.join();
  }

  bool is_inherited() const { return forks_ != forks.load(std::memory_order_relaxed); }

  bool try_lead(int64_t threads, const std::function<void(Team&)>& leader) {
    if (is_led_.exchange(true, std::memory_order_acquire)) return false;
    const struct Release {
      std::atomic<bool>& flag;
      ~Release() { flag.store(false, std::memory_order_release); }
    } release{is_led_};
    start_helpers();
    team_.limit(std::min(threads, threads_));
    leader(team_);
    return true;
  }

 private:
  void start_helpers() {
    try {
      for (int64_t thread = std::ssize(helpers_) + 1; thread < threads_; ++thread) {
        helpers_.emplace_back([this, thread] { team_.help(thread); });
      }
    } catch (const std::system_error&) {
      threads_ = std::ssize(helpers_) + 1;  // the system allows no more, and fewer give the same bits
    }
  }

  Team team_;
  const int forks_ = forks;
  std::atomic<bool> is_led_{false};
  int64_t threads_;
  std::vector<std::thread> helpers_;
};

Pool::~Pool() {
  if (Crew* crew = crew_; crew && !crew->is_inherited()) delete crew;
}

// It takes no lock, which a forked child could find held for ever.
Pool::Crew& Pool::crew() {
  Crew* crew = crew_;
  if (crew && !crew->is_inherited()) return *crew;
  auto fresh = std::make_unique<Crew>(threads_);
  return crew_.compare_exchange_strong(crew, fresh.get()) ? *fresh.release() : *crew;
}

void Pool::lead(int64_t threads, const std::function<void(Team&)>& leader) {
  if (crew().try_lead(threads, leader)) return;
  Team alone(1);
  leader(alone);
}

}  // namespace anyshard
