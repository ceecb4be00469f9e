// The only way from a Python object to a pointer.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "bindings.h"

namespace anyshard {

enum class DType { kFloat32, kFloat64, kBfloat16, kInt16, kInt32, kInt64, kBool, kOther };

// The memory of an object with Python's buffer protocol, or of a torch tensor on the CPU. It keeps that memory alive,
// and checks every pointer that it gives out. Use and destroy it with the GIL held.
class Buffer {
 public:
  // `name` is for error messages, and must be a literal.
  Buffer(nb::handle object, const char* name);

  static bool accepts(nb::handle object);

  DType dtype() const { return dtype_; }
  std::vector<int64_t> shape() const;

  // All the bytes, which must be C-contiguous.
  std::span<const char> bytes(size_t alignment = 1) const { return memory(alignment); }
  std::span<char> writable_bytes(size_t alignment = 1) const;

  // All the elements, which must have this dtype.
  template <class T>
  std::span<const T> elements(DType expected) const {
    require_dtype(expected);
    const std::span<const char> all = bytes(sizeof(T));
    return {reinterpret_cast<const T*>(all.data()), all.size() / sizeof(T)};
  }

  // The same, where there must be exactly `count`.
  template <class T>
  const T* elements(DType expected, int64_t count) const {
    const std::span<const T> all = elements<T>(expected);
    if (std::ssize(all) != count) fail("has " + std::to_string(all.size()) + " elements, not " + std::to_string(count));
    return all.data();
  }

  template <class T>
  T* writable_elements(DType expected, int64_t count) const {
    require_writable();
    return const_cast<T*>(elements<T>(expected, count));
  }

  std::span<const float> floats() const { return elements<float>(DType::kFloat32); }
  const float* floats(int64_t count) const { return elements<float>(DType::kFloat32, count); }
  float* writable_floats(int64_t count) const { return writable_elements<float>(DType::kFloat32, count); }

  // A tensor's storage can be freed or resized at any time, whereas the buffer protocol pins its memory.
  bool can_move() const { return !view_; }
  // Throws if that has happened. For pointers that are kept while Python runs.
  void require_unmoved() const;

  // Throws a ValueError that starts with the name.
  [[noreturn]] void fail(const std::string& problem) const;

 private:
  void open_view(nb::handle object);
  void open_tensor(nb::handle tensor);
  void require_dtype(DType expected) const;
  void require_writable() const;
  std::span<char> memory(size_t alignment) const;
  std::span<char> view_memory() const;
  std::span<char> tensor_memory() const;

  const char* name_;
  DType dtype_ = DType::kOther;
  std::shared_ptr<const Py_buffer> view_;  // null for a tensor, which has the rest instead
  nb::object tensor_, storage_;
  uintptr_t start_ = 0, storage_start_ = 0, storage_bytes_ = 0;
};

}  // namespace anyshard
