// The named values from which a block is made. They let one binding serve every kind of block.
#pragma once

#include <map>
#include <string>
#include <utility>
#include <variant>

#include "layers.h"

namespace anyshard {

using FloatArray = std::span<const float>;
// The first alternative counts as absent.
using Field =
    std::variant<std::monostate, bool, int64_t, float, std::string, Norm, Linear, Projection, Counts, FloatArray>;
using FieldMap = std::map<std::string, Field>;

[[noreturn]] void fail_field(const std::string& kind, const std::string& name, const std::string& problem);

// Each field is taken once. One that is missing or has another type throws, with its name.
class Fields {
 public:
  Fields(std::string kind, FieldMap values) : kind_(std::move(kind)), values_(std::move(values)) {}

  template <class T>
  std::optional<T> optional(const char* name) {
    Field field = take(name, Field(std::in_place_type<T>));
    if (T* value = std::get_if<T>(&field)) return std::move(*value);
    return std::nullopt;
  }

  template <class T>
  T required(const char* name) {
    std::optional<T> value = optional<T>(name);
    if (!value) fail_field(kind_, name, "is missing");
    return std::move(*value);
  }

  // A string that names one of the choices.
  template <class T>
  T choice(const char* name, std::initializer_list<std::pair<const char*, T>> choices) {
    const std::string given = required<std::string>(name);
    std::string known;
    for (const auto& [word, value] : choices) {
      if (given == word) return value;
      known.append(known.empty() ? "" : ", ").append(word);
    }
    fail_field(kind_, name, "is '" + given + "', and not one of " + known);
  }

  void require_all_taken() const;

 private:
  // Gives a field of the example's type, or an absent one.
  Field take(const char* name, const Field& example);

  std::string kind_;
  FieldMap values_;
};

}  // namespace anyshard
