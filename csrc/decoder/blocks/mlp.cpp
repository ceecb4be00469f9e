// A dense MLP, with gates or without.
#include "feed_forward.h"

namespace anyshard {
namespace {

class MlpBlock final : public Block {
 public:
  explicit MlpBlock(Fields& fields) : mlp_(fields) {}

  void check(const Model& model) const override { mlp_.check(model, 1); }

  void run(StepContext& step) const override {
    step.project(mlp_.up_proj, step.normed, step.wide);
    mlp_.activate(step);
    step.project({&mlp_.down_proj, 1}, step.inner, step.update);
  }

 private:
  FeedForward mlp_;
};

[[maybe_unused]] const bool kIsRegistered = register_block<MlpBlock>("mlp");

}  // namespace
}  // namespace anyshard
