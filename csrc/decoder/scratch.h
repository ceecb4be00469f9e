// Memory that one step hands on to the next on its thread. malloc would return it to the system, and faulting it in
// again takes a fifth of a small model's step.
#pragma once

#include <cstdint>
#include <memory>

namespace anyshard {

struct KeepScratch {
  int64_t bytes = 0;
  void operator()(void* memory) const noexcept;
};

using ScratchMemory = std::unique_ptr<void, KeepScratch>;

// At least so many bytes. They start at a cache line, as on AMD's CPUs a copy between other offsets can be very slow.
ScratchMemory take_scratch(int64_t bytes);

// For the start of a step. It frees what the step before did not use.
void free_stale_scratch();

}  // namespace anyshard
