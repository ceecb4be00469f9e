// Structs that point into tensors, and keep those alive.
#pragma once

#include <optional>
#include <vector>

#include "buffer.h"

namespace anyshard {

template <class Part>
struct Owning {
  Part part;
  std::vector<Buffer> buffers;
};

// Collects the buffers of the tensors and the parts that a new part is made of.
class Owner {
 public:
  const Buffer& add(nb::handle tensor, const char* name) { return buffers_.emplace_back(tensor, name); }

  template <class Part>
  Part take(const Owning<Part>& owning) {
    buffers_.insert(buffers_.end(), owning.buffers.begin(), owning.buffers.end());
    return owning.part;
  }

  template <class Part>
  std::optional<Part> take(const std::optional<Owning<Part>>& owning) {
    return owning ? std::optional(take(*owning)) : std::nullopt;
  }

  template <class Part>
  std::vector<Part> take(const std::vector<Owning<Part>>& all) {
    std::vector<Part> parts;
    for (const auto& owning : all) parts.push_back(take(owning));
    return parts;
  }

  template <class Part>
  Owning<Part> finish(Part part) {
    return {std::move(part), std::move(buffers_)};
  }

 private:
  std::vector<Buffer> buffers_;
};

}  // namespace anyshard
