// Structs that point into buffers, and keep those alive.
#pragma once

#include <optional>
#include <vector>

#include "buffer.h"

namespace anyshard {

template <class Part>
struct Owning;

// Collects the buffers and the parts that a new part is made of.
class Owner {
 public:
  const Buffer& add(Buffer buffer) { return (buffer.can_move() ? movable_ : pinned_).emplace_back(std::move(buffer)); }
  const Buffer& add(nb::handle object, const char* name) { return add(Buffer(object, name)); }

  template <class Part>
  Part take(const Owning<Part>& owning) {
    pinned_.insert(pinned_.end(), owning.owner.pinned_.begin(), owning.owner.pinned_.end());
    movable_.insert(movable_.end(), owning.owner.movable_.begin(), owning.owner.movable_.end());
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
    return {std::move(part), std::move(*this)};
  }

  void require_unmoved() const {
    for (const Buffer& buffer : movable_) buffer.require_unmoved();
  }

 private:
  std::vector<Buffer> pinned_, movable_;
};

template <class Part>
struct Owning {
  Part part;
  Owner owner;
};

}  // namespace anyshard
