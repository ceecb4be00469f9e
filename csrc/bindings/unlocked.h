#pragma once

#include <unistd.h>

#include "bindings.h"

namespace anyshard {

// Releases the GIL for a scope.
class Unlocked {
 public:
  Unlocked() = default;
  Unlocked(const Unlocked&) = delete;

  // While Python exits, it ends a daemon thread that asks for the GIL by unwinding its stack. That would abort the
  // process here, or release buffers without the GIL. So the thread waits for the exit instead, as in Python 3.14.
  ~Unlocked() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      while (true) pause();
    }
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

}  // namespace anyshard
