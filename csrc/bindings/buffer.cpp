#include "buffer.h"

#include <nanobind/stl/vector.h>

#include <array>
#include <bit>
#include <string_view>

#include "checks.h"

namespace anyshard {
namespace {

// In the order of DType.
constexpr std::array kDTypeNames = {"float32", "float64", "bfloat16", "int16", "int32", "int64", "bool"};

// The module does not link libtorch, so it asks Python. Looking these up once keeps that quick.
struct Torch {
  nb::object module;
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

  explicit Torch(nb::handle loaded) : module(nb::borrow(loaded)) {
    for (size_t i = 0; i < dtypes.size(); ++i) dtypes[i] = module.attr(kDTypeNames[i]);
  }

  static nb::object interned(const char* name) { return nb::steal(PyUnicode_InternFromString(name)); }
};

const Torch* torch;  // never freed, as Python has ended before static objects are destroyed

// It never imports torch: until something else has, there are no tensors.
bool is_tensor(nb::handle object) {
  if (!torch) {
    const nb::object module = nb::borrow(PyDict_GetItemString(PyImport_GetModuleDict(), "torch"));
    if (!module.is_valid() || !nb::hasattr(module, "Tensor")) return false;
    torch = new Torch(module);
  }
  return nb::isinstance(object, torch->tensor_type);
}

// The syntax is that of Python's struct module.
std::string_view format_of(const Py_buffer& view) { return view.format ? view.format : "B"; }

DType dtype_of(const Py_buffer& view) {
  constexpr char kNativeOrder = std::endian::native == std::endian::little ? '<' : '>';
  std::string_view format = format_of(view);
  if (format.starts_with('@') || format.starts_with('=') || format.starts_with(kNativeOrder)) format.remove_prefix(1);
  if (format == "f" && view.itemsize == 4) return DType::kFloat32;
  if (format == "d" && view.itemsize == 8) return DType::kFloat64;
  if (format == "?") return DType::kBool;
  if (format != "h" && format != "i" && format != "l" && format != "q") return DType::kOther;
  return view.itemsize == 2 ? DType::kInt16 : view.itemsize == 4 ? DType::kInt32 : DType::kInt64;
}

bool holds_objects(const Py_buffer& view) {
  bool is_name = false;  // of a record's field, which stands between colons
  for (const char code : format_of(view)) {
    if (code == ':') is_name = !is_name;
    if (code == 'O' && !is_name) return true;
  }
  return false;
}

// Never copied, as an exporter may point into the struct.
struct View : Py_buffer {
  explicit View(nb::handle object) {
    if (PyObject_GetBuffer(object.ptr(), this, PyBUF_RECORDS_RO) != 0) throw nb::python_error();
  }
  ~View() { PyBuffer_Release(this); }
  View(const View&) = delete;
};

DType dtype_of(nb::handle tensor) {
  const nb::object dtype = tensor.attr(torch->dtype);
  for (size_t i = 0; i < torch->dtypes.size(); ++i) {
    if (dtype.is(torch->dtypes[i])) return static_cast<DType>(i);
  }
  return DType::kOther;
}

std::string class_name(nb::handle value) { return nb::str(value.type().attr("__name__")).c_str(); }

}  // namespace

bool Buffer::accepts(nb::handle object) { return PyObject_CheckBuffer(object.ptr()) || is_tensor(object); }

Buffer::Buffer(nb::handle object, const char* name) : name_(name) {
  if (PyObject_CheckBuffer(object.ptr())) {
    open_view(object);
  } else if (is_tensor(object)) {
    open_tensor(object);
  } else {
    throw nb::type_error((std::string(name) + " must be a tensor or a buffer, not a " + class_name(object)).c_str());
  }
}

void Buffer::open_view(nb::handle object) {
  view_ = std::make_shared<View>(object);
  dtype_ = dtype_of(*view_);
  // Writing over their pointers would crash Python.
  if (dtype_ == DType::kOther && holds_objects(*view_)) fail("holds Python objects");
}

void Buffer::open_tensor(nb::handle tensor) {
  tensor_ = nb::borrow(tensor);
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

std::vector<int64_t> Buffer::shape() const {
  if (!view_) return nb::cast<std::vector<int64_t>>(tensor_.attr(torch->shape));
  return view_->shape ? std::vector<int64_t>(view_->shape, view_->shape + view_->ndim) : std::vector<int64_t>();
}

std::span<char> Buffer::writable_bytes(size_t alignment) const {
  require_writable();
  return memory(alignment);
}

void Buffer::require_unmoved() const {
  if (!can_move()) return;
  if (nb::cast<uintptr_t>(torch->storage_data_ptr(storage_)) != storage_start_ ||
      nb::cast<uintptr_t>(torch->storage_nbytes(storage_)) != storage_bytes_) {
    fail("has had its storage freed or resized");
  }
}

void Buffer::fail(const std::string& problem) const { throw std::invalid_argument(std::string(name_) + " " + problem); }

void Buffer::require_dtype(DType expected) const {
  if (dtype_ != expected) fail(std::string("must be ") + kDTypeNames.at(static_cast<size_t>(expected)));
}

void Buffer::require_writable() const {
  if (view_ && view_->readonly) fail("is read-only");
}

std::span<char> Buffer::memory(size_t alignment) const {
  const std::span<char> all = view_ ? view_memory() : tensor_memory();
  if (reinterpret_cast<uintptr_t>(all.data()) % alignment != 0) fail("is not aligned to the size of its elements");
  return all;
}

std::span<char> Buffer::view_memory() const {
  if (view_->len == 0) return {};
  if (!PyBuffer_IsContiguous(view_.get(), 'C')) fail("is not contiguous");
  return {static_cast<char*>(view_->buf), static_cast<size_t>(view_->len)};
}

std::span<char> Buffer::tensor_memory() const {
  if (!nb::cast<bool>(torch->is_contiguous(tensor_))) fail("is not contiguous");
  const auto nbytes = nb::cast<int64_t>(tensor_.attr(torch->nbytes));
  if (nbytes == 0) return {};
  const uintptr_t offset = start_ - storage_start_;  // huge if the tensor starts before its storage
  if (storage_start_ == 0 || offset > storage_bytes_ || static_cast<uintptr_t>(nbytes) > storage_bytes_ - offset) {
    fail("reaches outside its storage, which may have been freed or resized");
  }
  return {reinterpret_cast<char*>(start_), static_cast<size_t>(nbytes)};
}

}  // namespace anyshard
