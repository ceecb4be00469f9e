// Picks a kernel set for this CPU, and spreads its work over the caller's thread pool.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "format.h"

namespace anyshard {

// The signature of libtorch's torch_parallel_for.
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain,
                                void (*body)(int64_t begin, int64_t end, void* context), void* context);

struct Engine {
  const Kernels* kernels;
  ParallelFor parallel_for;

  // Fills in the product's scratch memory itself.
  void multiply(Product product) const;
  void fit(const Encoding& encoding) const;
  void encode(const Encoding& encoding) const;
};

// The kernel sets that this CPU can run, fastest first.
std::vector<std::pair<std::string, const Kernels*>> supported_kernels();

}  // namespace anyshard
