// The only way from a Python tensor to a pointer.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "bindings.h"

namespace anyshard {

enum class DType { kFloat32, kFloat64, kBfloat16, kInt16, kInt32, kInt64, kBool, kOther };

// Looks up what `Buffer` needs from torch. The module calls it once.
void import_torch();

// A CPU tensor's memory. Every pointer that it gives out has been checked against the tensor's storage, which it
// keeps alive. Use and destroy it with the GIL held.
class Buffer {
 public:
  // `name` is for error messages, and must be a literal.
  Buffer(nb::handle tensor, const char* name);

  DType dtype() const { return dtype_; }
  std::vector<int64_t> shape() const;

  // All the bytes of a contiguous tensor.
  std::span<char> bytes() const;

  // All the elements of a contiguous tensor of this dtype.
  template <class T>
  std::span<T> elements(DType expected) const {
    require_dtype(expected);
    const std::span<char> all = bytes();
    return {reinterpret_cast<T*>(all.data()), all.size() / sizeof(T)};
  }

  // The same, where there must be exactly `count`.
  template <class T>
  T* elements(DType expected, int64_t count) const {
    const std::span<T> all = elements<T>(expected);
    if (std::ssize(all) != count) fail("has " + std::to_string(all.size()) + " elements, not " + std::to_string(count));
    return all.data();
  }

  std::span<float> floats() const { return elements<float>(DType::kFloat32); }
  float* floats(int64_t count) const { return elements<float>(DType::kFloat32, count); }

  // Throws if the storage has been freed or resized. For pointers that are kept from one call to the next.
  void require_unmoved() const;

  // Throws a ValueError that starts with the tensor's name.
  [[noreturn]] void fail(const std::string& problem) const;

 private:
  void require_dtype(DType expected) const;
  char* checked_start(int64_t nbytes) const;

  nb::object tensor_, storage_;
  const char* name_;
  DType dtype_;
  uintptr_t start_, storage_start_, storage_bytes_;
};

}  // namespace anyshard
