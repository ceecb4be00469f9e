// Threads of our own, for kernels that run without torch.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>

#include "team.h"

namespace anyshard {

class Pool {
 public:
  // `threads` counts the caller. The first call of `lead` starts the helpers, which inherit its CPU affinity.
  explicit Pool(int64_t threads) : threads_(threads) {}
  ~Pool();
  Pool(const Pool&) = delete;

  // Calls `leader` on this thread, with up to `threads - 1` helpers. While another caller has them, it gets none:
  // waiting could deadlock two ranks that share a pool.
  void lead(int64_t threads, const std::function<void(Team&)>& leader);

 private:
  class Crew;

  Crew& crew();

  const int64_t threads_;
  std::atomic<Crew*> crew_{nullptr};
};

}  // namespace anyshard
