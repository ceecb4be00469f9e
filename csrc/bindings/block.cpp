// One class for every kind of residual block: its keywords become the block's fields.
#include "decoder/block.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "owning.h"

namespace anyshard {
namespace {

using namespace nb::literals;

// Throws std::invalid_argument if no field can hold the value.
Field to_field(nb::handle value, Owner& owner) {
  if (value.is_none()) return {};
  if (PyBool_Check(value.ptr())) return value.ptr() == Py_True;
  if (int64_t number; PyLong_Check(value.ptr()) && nb::try_cast(value, number)) return number;
  if (PyFloat_Check(value.ptr())) return static_cast<float>(PyFloat_AsDouble(value.ptr()));
  if (std::string text; nb::try_cast(value, text)) return text;
  if (nb::isinstance<Owning<Norm>>(value)) return owner.take(nb::cast<const Owning<Norm>&>(value));
  if (nb::isinstance<Owning<Linear>>(value)) return owner.take(nb::cast<const Owning<Linear>&>(value));
  if (PyList_Check(value.ptr()) || PyTuple_Check(value.ptr())) {
    if (Counts counts; nb::try_cast(value, counts)) return counts;
    if (std::vector<Owning<Linear>> linears; nb::try_cast(value, linears)) return owner.take(linears);
    throw std::invalid_argument("a list must hold only ints, or only Linears");
  }
  if (Buffer::accepts(value)) return owner.add(value, "a block's array").floats();
  throw std::invalid_argument(std::string("no field takes this ") + Py_TYPE(value.ptr())->tp_name);
}

void init_block(Owning<ResidualBlock>* self, const std::string& kind, nb::kwargs given) {
  Owner owner;
  FieldMap fields;
  for (const auto [key, value] : given) {
    const auto name = nb::cast<std::string>(key);
    try {
      fields.emplace(name, to_field(value, owner));
    } catch (const std::invalid_argument& error) {
      fail_field(kind, name, std::string("is wrong: ") + error.what());
    }
  }
  new (self) Owning<ResidualBlock>(owner.finish(make_block(kind, std::move(fields))));
}

}  // namespace

void bind_block(nb::module_& m) {
  nb::class_<Owning<ResidualBlock>>(m, "Block").def("__init__", init_block, "kind"_a, "fields"_a);
}

}  // namespace anyshard
