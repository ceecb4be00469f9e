// Residual blocks. Each kind is one file in blocks/, with a subclass of Block and a call of `register_block`.
#pragma once

#include <memory>

#include "cache.h"
#include "fields.h"

namespace anyshard {

struct Model;
class StepContext;

// It is constant once made, so several steps may run it at once.
class Block {
 public:
  virtual ~Block() = default;

  // Throws unless the fields fit each other and the model. `run` relies on that.
  virtual void check(const Model& model) const = 0;
  // What it keeps of each token in the KV cache. A block with no state must treat each row by itself.
  virtual std::optional<KvShape> state() const { return std::nullopt; }
  // From `step.normed` to this rank's columns of `step.update`.
  virtual void run(StepContext& step) const = 0;
};

// x += scale * post_norm(block(norm(x)))
struct ResidualBlock {
  Norm norm;
  std::optional<Norm> post_norm;
  float scale;
  std::shared_ptr<const Block> block;
};

// Throws if the kind or a field is unknown, or if a field is missing or has the wrong type.
ResidualBlock make_block(const std::string& kind, FieldMap fields);

using BlockFactory = std::shared_ptr<const Block> (*)(Fields&);
bool register_block(const char* kind, BlockFactory factory);

// Returns true, so that it can initialize a constant in the kind's file.
template <class Kind>
bool register_block(const char* kind) {
  return register_block(kind,
                        [](Fields& fields) -> std::shared_ptr<const Block> { return std::make_shared<Kind>(fields); });
}

}  // namespace anyshard
