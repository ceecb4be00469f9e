#include "scratch.h"

#include <sys/mman.h>

#include <array>
#include <new>
#include <utility>

namespace anyshard {
namespace {

constexpr std::align_val_t kAlignment{64};
constexpr int64_t kMostKeptBytes = 32 << 20;

// So that a prefill's memory does go back to the system once it is stale.
constexpr int64_t kLeastMappedBytes = 1 << 20;

void* allocate(int64_t bytes) {
  if (bytes < kLeastMappedBytes) return ::operator new(bytes, kAlignment);
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  return memory;
}

struct Free {
  int64_t bytes;
  void operator()(void* memory) const {
    if (bytes < kLeastMappedBytes) return ::operator delete(memory, kAlignment);
    munmap(memory, bytes);
  }
};

struct Spare {
  std::unique_ptr<void, Free> memory;
  bool is_stale = false;

  int64_t bytes() const { return memory.get_deleter().bytes; }
};

thread_local std::array<Spare, 32> spares;

}  // namespace

void KeepScratch::operator()(void* memory) const noexcept {
  Spare kept{std::unique_ptr<void, Free>(memory, {bytes})};
  for (Spare& spare : spares) {
    if (!spare.memory && bytes <= kMostKeptBytes) return std::swap(spare, kept);
  }
}

ScratchMemory take_scratch(int64_t bytes) {
  Spare* best = nullptr;
  for (Spare& spare : spares) {
    // With no upper bound, decoding would hold on to a prefill's memory.
    const bool fits = spare.memory && bytes <= spare.bytes() && spare.bytes() / 2 <= bytes;
    if (fits && (!best || spare.bytes() < best->bytes())) best = &spare;
  }
  if (best) return {best->memory.release(), {best->bytes()}};
  return {allocate(bytes), {bytes}};
}

void free_stale_scratch() {
  for (Spare& spare : spares) {
    if (std::exchange(spare.is_stale, true)) spare.memory.reset();
  }
}

}  // namespace anyshard
