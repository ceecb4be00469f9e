#include "scratch.h"

#include <array>
#include <new>
#include <utility>

namespace anyshard {
namespace {

constexpr std::align_val_t kAlignment{64};
constexpr int64_t kMostKeptBytes = 32 << 20;

struct Free {
  void operator()(void* memory) const { ::operator delete(memory, kAlignment); }
};

struct Spare {
  std::unique_ptr<void, Free> memory;
  int64_t bytes = 0;
  bool is_stale = false;
};

thread_local std::array<Spare, 32> spares;

}  // namespace

void KeepScratch::operator()(void* memory) const noexcept {
  Spare kept{std::unique_ptr<void, Free>(memory), bytes};
  for (Spare& spare : spares) {
    if (!spare.memory && bytes <= kMostKeptBytes) return std::swap(spare, kept);
  }
}

ScratchMemory take_scratch(int64_t bytes) {
  Spare* best = nullptr;
  for (Spare& spare : spares) {
    // With no upper bound, decoding would hold on to a prefill's memory.
    const bool fits = spare.memory && bytes <= spare.bytes && spare.bytes / 2 <= bytes;
    if (fits && (!best || spare.bytes < best->bytes)) best = &spare;
  }
  if (best) return {best->memory.release(), {best->bytes}};
  return {::operator new(bytes, kAlignment), {bytes}};
}

void free_stale_scratch() {
  for (Spare& spare : spares) {
    if (std::exchange(spare.is_stale, true)) spare.memory.reset();
  }
}

}  // namespace anyshard
