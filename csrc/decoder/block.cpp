#include "block.h"

#include <stdexcept>

namespace anyshard {
namespace {

// A function, as the kinds' files may be initialized before this one.
std::map<std::string, BlockFactory>& factories() {
  static std::map<std::string, BlockFactory> all;
  return all;
}

}  // namespace

bool register_block(const char* kind, BlockFactory factory) { return factories().emplace(kind, factory).second; }

ResidualBlock make_block(const std::string& kind, FieldMap values) {
  const auto found = factories().find(kind);
  if (found == factories().end()) {
    std::string known;
    for (const auto& [name, factory] : factories()) known.append(known.empty() ? "" : ", ").append(name);
    throw std::invalid_argument("the kind of block '" + kind + "' is not one of " + known);
  }
  Fields fields(kind, std::move(values));
  ResidualBlock block{.norm = fields.required<Norm>("norm"),
                      .post_norm = fields.optional<Norm>("post_norm"),
                      .scale = fields.optional<float>("scale").value_or(1),
                      .block = found->second(fields)};
  fields.require_all_taken();
  return block;
}

}  // namespace anyshard
