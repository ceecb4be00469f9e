#include "fields.h"

#include <stdexcept>

namespace anyshard {
namespace {

// In the order of Field's alternatives.
constexpr const char* kTypeNames[] = {"None",           "a bool",         "an int",   "a float",
                                      "a str",          "a Norm",         "a Linear", "a list of one Linear or more",
                                      "a list of ints", "a float32 array"};
static_assert(std::size(kTypeNames) == std::variant_size_v<Field>);

}  // namespace

void fail_field(const std::string& kind, const std::string& name, const std::string& problem) {
  throw std::invalid_argument("the field '" + name + "' of the " + kind + " block " + problem);
}

Field Fields::take(const char* name, const Field& example) {
  auto entry = values_.extract(name);
  if (!entry || std::holds_alternative<std::monostate>(entry.mapped())) return {};
  Field& field = entry.mapped();
  if (std::holds_alternative<int64_t>(field) && std::holds_alternative<float>(example)) {
    return static_cast<float>(std::get<int64_t>(field));
  }
  const Projection* linears = std::get_if<Projection>(&field);
  if (field.index() != example.index() || (linears && linears->empty())) {
    fail_field(kind_, name, std::string("must be ") + kTypeNames[example.index()]);
  }
  return std::move(field);
}

void Fields::require_all_taken() const {
  if (!values_.empty()) fail_field(kind_, values_.begin()->first, "is unknown");
}

}  // namespace anyshard
