// How a rank waits for another, whatever carries their data.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>

namespace anyshard {

inline double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

struct Waiting {
  bool spins;  // before it sleeps
  double timeout_seconds;
  std::function<void()> poll;  // runs after each nap, and may throw

  bool keeps_spinning(double start) const { return spins && now() - start < 1e-3; }

  // A rank that has waited for long may be an idle server's, and wakes less often.
  static int nap_milliseconds(double start) { return now() - start < 0.1 ? 50 : 500; }

  void require_time_left(double start, const std::string& peer) const {
    if (now() - start <= timeout_seconds) return;
    throw std::runtime_error(peer + " did not join a collective within " +
                             std::to_string(static_cast<int64_t>(timeout_seconds)) + " seconds");
  }
};

}  // namespace anyshard
