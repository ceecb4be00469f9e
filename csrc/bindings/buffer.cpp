#include "buffer.h"

#include <nanobind/stl/vector.h>

#include <array>

#include "checks.h"

namespace anyshard {
namespace {

// In the order of DType.
constexpr std::array kDTypeNames = {"float32", "float64", "bfloat16", "int16", "int32", "int64", "bool"};

// The module does not link libtorch, so it asks Python. Looking these up once keeps that quick.
struct Torch {
  nb::module_ module = nb::module_::import_("torch");
  nb::object tensor_type = module.attr("Tensor");
  nb::object data_ptr = tensor_type.attr("data_ptr");
  nb::object is_contiguous = tensor_type.attr("is_contiguous");
  nb::object is_neg = tensor_type.attr("is_neg");
  nb::object untyped_storage = tensor_type.attr("untyped_storage");
  nb::object storage_data_ptr = module.attr("UntypedStorage").attr("data_ptr");
  nb::object storage_nbytes = module.attr("UntypedStorage").attr("nbytes");
  nb::object cpu = module.attr("device")("cpu");
  nb::object device = interned("device"), dtype = interned("dtype");
  nb::object nbytes = interned("nbytes"), shape = interned("shape");
  std::array<nb::object, kDTypeNames.size()> dtypes;

  Torch() {
    for (size_t i = 0; i < dtypes.size(); ++i) dtypes[i] = module.attr(kDTypeNames[i]);
  }

  static nb::object interned(const char* name) { return nb::steal(PyUnicode_InternFromString(name)); }
};

const Torch* torch;  // never freed, as Python has ended before static objects are destroyed

DType dtype_of(nb::handle tensor) {
  const nb::object dtype = tensor.attr(torch->dtype);
  for (size_t i = 0; i < torch->dtypes.size(); ++i) {
    if (dtype.is(torch->dtypes[i])) return static_cast<DType>(i);
  }
  return DType::kOther;
}

std::string class_name(nb::handle value) { return nb::str(value.type().attr("__name__")).c_str(); }

}  // namespace

void import_torch() { torch = new Torch(); }

Buffer::Buffer(nb::handle tensor, const char* name) : tensor_(nb::borrow(tensor)), name_(name) {
  if (!nb::isinstance(tensor, torch->tensor_type)) {
    throw nb::type_error((std::string(name) + " must be a tensor, not a " + class_name(tensor)).c_str());
  }
  dtype_ = dtype_of(tensor);
  start_ = nb::cast<uintptr_t>(torch->data_ptr(tensor));
  if (start_ == 0 && nb::cast<int64_t>(tensor.attr(torch->nbytes)) != 0) {
    fail("is a " + class_name(tensor) + " with no memory: it is sharded, on the meta device, or its storage was freed");
  }
  if (nb::cast<bool>(torch->is_neg(tensor))) fail("is a lazily negated view");
  // A subclass may report anything about itself, so it is the storage that has the last word.
  storage_ = torch->untyped_storage(tensor);
  storage_start_ = nb::cast<uintptr_t>(torch->storage_data_ptr(storage_));
  storage_bytes_ = nb::cast<uintptr_t>(torch->storage_nbytes(storage_));
  if (!nb::getattr(storage_, torch->device).equal(torch->cpu)) fail("is not on the CPU");
}

std::vector<int64_t> Buffer::shape() const { return nb::cast<std::vector<int64_t>>(tensor_.attr(torch->shape)); }

std::span<char> Buffer::bytes() const {
  if (!nb::cast<bool>(torch->is_contiguous(tensor_))) fail("is not contiguous");
  const auto nbytes = nb::cast<int64_t>(tensor_.attr(torch->nbytes));
  return {checked_start(nbytes), static_cast<size_t>(nbytes)};
}

void Buffer::require_unmoved() const {
  if (nb::cast<uintptr_t>(torch->storage_data_ptr(storage_)) != storage_start_ ||
      nb::cast<uintptr_t>(torch->storage_nbytes(storage_)) != storage_bytes_) {
    fail("has had its storage freed or resized");
  }
}

void Buffer::fail(const std::string& problem) const { throw std::invalid_argument(std::string(name_) + " " + problem); }

void Buffer::require_dtype(DType expected) const {
  if (dtype_ != expected) fail(std::string("must be ") + kDTypeNames.at(static_cast<size_t>(expected)));
}

char* Buffer::checked_start(int64_t nbytes) const {
  if (nbytes == 0) return nullptr;
  const uintptr_t offset = start_ - storage_start_;  // huge if the tensor starts before its storage
  if (storage_start_ == 0 || offset > storage_bytes_ || static_cast<uintptr_t>(nbytes) > storage_bytes_ - offset) {
    fail("reaches outside its storage, which may have been freed or resized");
  }
  return reinterpret_cast<char*>(start_);
}

}  // namespace anyshard
