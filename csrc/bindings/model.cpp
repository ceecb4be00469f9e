// The parts from which Python builds a model for the decoder.
#include "decoder/model.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "owning.h"
#include "packed.h"

namespace anyshard {
namespace {

using namespace nb::literals;

template <class Part>
using Optional = std::optional<Owning<Part>>;
template <class Part>
using Several = std::vector<Owning<Part>>;

Owning<Norm> make_norm(nb::handle weight, nb::handle bias, float epsilon, float weight_offset, bool subtracts_mean) {
  Owner owner;
  Norm norm{owner.add(weight, "a norm's weight").floats(), nullptr, epsilon, weight_offset, subtracts_mean};
  if (!bias.is_none()) norm.bias = owner.add(bias, "a norm's bias").floats(norm.weight.size());
  return owner.finish(norm);
}

Owning<Linear> make_linear(const Format& format, nb::handle codes, nb::handle scales, nb::handle column_scales,
                           nb::handle column_order, nb::list bias, int64_t stacked) {
  PackedBuffers packed(codes, scales, column_scales, column_order);
  Linear linear{packed.weight(format, stacked), {}, stacked};
  std::vector<Buffer> buffers = std::move(packed.all);
  for (const nb::handle piece : bias) linear.bias.push_back(buffers.emplace_back(piece, "the bias").floats());
  return {std::move(linear), std::move(buffers)};
}

Owning<Embedding> make_embedding(nb::handle table, Counts rows, float scale) {
  Owner owner;
  Embedding embedding{{}, std::nullopt, std::move(rows), scale};
  if (nb::isinstance<Owning<Linear>>(table)) {
    const Linear linear = owner.take(nb::cast<const Owning<Linear>&>(table));
    require(linear.stacked == 1, "an embedding cannot be a stack");
    embedding.packed = linear.weight;
  } else {
    embedding.floats = owner.add(table, "an embedding").floats();
  }
  return owner.finish(std::move(embedding));
}

Owning<Rotary> make_rotary(nb::handle frequencies, float scale) {
  Owner owner;
  return owner.finish(Rotary{owner.add(frequencies, "the tensor of rotary frequencies").floats(), scale});
}

Owning<Router> make_router(nb::handle weight, nb::handle bias, int64_t experts, int64_t top_k, bool renormalizes) {
  Owner owner;
  Router router{owner.add(weight, "the router's weight").floats(), nullptr, experts, top_k, renormalizes};
  if (!bias.is_none()) router.bias = owner.add(bias, "the router's bias").floats(experts);
  return owner.finish(router);
}

Owning<AttentionSublayer> make_attention(const HeadCounts& heads, const Several<Linear>& qkv_proj,
                                         const Owning<Linear>& o_proj, Counts inner, const Optional<Norm>& query_norm,
                                         const Optional<Norm>& key_norm, std::optional<int64_t> rotary,
                                         std::optional<int64_t> window, float scaling, float softcap,
                                         nb::handle sinks) {
  Owner owner;
  return owner.finish(AttentionSublayer{
      .heads = heads,
      .qkv_proj = owner.take(qkv_proj),
      .o_proj = owner.take(o_proj),
      .inner = std::move(inner),
      .query_norm = owner.take(query_norm),
      .key_norm = owner.take(key_norm),
      .rotary = rotary,
      .window = window,
      .scaling = scaling,
      .softcap = softcap,
      .sinks = sinks.is_none() ? std::span<float>() : owner.add(sinks, "the tensor of sinks").floats()});
}

Owning<MlpSublayer> make_mlp(const Several<Linear>& up_proj, const Owning<Linear>& down_proj, Counts inner,
                             const Activation& activation, Gates gates, const Optional<Router>& router) {
  Owner owner;
  return owner.finish(
      MlpSublayer{owner.take(up_proj), owner.take(down_proj), std::move(inner), activation, gates, owner.take(router)});
}

Owning<Layer> make_layer(const Owning<AttentionSublayer>& attention, const Owning<MlpSublayer>& mlp,
                         const Owning<Norm>& before_attention, const Owning<Norm>& before_mlp,
                         const Optional<Norm>& after_attention, const Optional<Norm>& after_mlp, float scale) {
  Owner owner;
  return owner.finish(Layer{owner.take(attention), owner.take(mlp), owner.take(before_attention),
                            owner.take(before_mlp), owner.take(after_attention), owner.take(after_mlp), scale});
}

Owning<OutputLayer> make_output(const Owning<Linear>& linear, Counts vocabulary, float divisor, float softcap) {
  Owner owner;
  return owner.finish(OutputLayer{owner.take(linear), std::move(vocabulary), divisor, softcap});
}

Owning<Model> make_model(int64_t rank, Counts hidden, const Optional<Embedding>& tokens,
                         const Optional<Embedding>& positions, float input_scale, const Several<Rotary>& rotaries,
                         const Several<Layer>& layers, const Owning<Norm>& final_norm,
                         const Optional<OutputLayer>& output, bool has_last_layer) {
  Owner owner;
  Model model{.rank = rank,
              .hidden = std::move(hidden),
              .tokens = owner.take(tokens),
              .positions = owner.take(positions),
              .input_scale = input_scale,
              .rotaries = owner.take(rotaries),
              .layers = owner.take(layers),
              .final_norm = owner.take(final_norm),
              .output = owner.take(output),
              .has_last_layer = has_last_layer};
  check(model);
  return owner.finish(std::move(model));
}

template <class Part, class Make, class... Arguments>
void bind_part(nb::module_& m, const char* name, Make make, const Arguments&... arguments) {
  nb::class_<Owning<Part>>(m, name).def(nb::new_(make), nb::kw_only(), arguments...);
}

}  // namespace

void bind_model(nb::module_& m) {
  nb::enum_<ActivationFunction>(m, "ActivationFunction")
      .value("SILU", ActivationFunction::kSilu)
      .value("GELU_TANH", ActivationFunction::kGeluTanh)
      .value("CLAMPED_SWIGLU", ActivationFunction::kClampedSwiglu);
  nb::enum_<Gates>(m, "Gates")
      .value("NONE", Gates::kNone)
      .value("HALVES", Gates::kHalves)
      .value("PAIRS", Gates::kPairs);
  nb::class_<Activation>(m, "Activation")
      .def(nb::init<ActivationFunction, float, float>(), "function"_a, nb::kw_only(), "slope"_a = 1.0f,
           "limit"_a = 0.0f);
  nb::class_<HeadCounts>(m, "HeadCounts")
      .def(nb::init<int64_t, int64_t, int64_t, int64_t, int64_t>(), nb::kw_only(), "head_dim"_a, "query_count"_a,
           "kv_count"_a, "queries_per_kv"_a, "first"_a);

  bind_part<Norm>(m, "Norm", make_norm, "weight"_a, "bias"_a.none(), "epsilon"_a, "weight_offset"_a,
                  "subtracts_mean"_a);
  bind_part<Linear>(m, "Linear", make_linear, "format"_a, "codes"_a, "scales"_a, "column_scales"_a.none() = nb::none(),
                    "column_order"_a.none() = nb::none(), "bias"_a, "stacked"_a = 1);
  bind_part<Embedding>(m, "Embedding", make_embedding, "table"_a, "rows"_a, "scale"_a = 1.0f);
  bind_part<Rotary>(m, "Rotary", make_rotary, "frequencies"_a, "scale"_a);
  bind_part<Router>(m, "Router", make_router, "weight"_a, "bias"_a.none() = nb::none(), "experts"_a, "top_k"_a,
                    "renormalizes"_a);
  bind_part<AttentionSublayer>(m, "Attention", make_attention, "heads"_a, "qkv_proj"_a, "o_proj"_a, "inner"_a,
                               "query_norm"_a = nb::none(), "key_norm"_a = nb::none(), "rotary"_a = nb::none(),
                               "window"_a = nb::none(), "scaling"_a, "softcap"_a = 0.0f, "sinks"_a.none() = nb::none());
  bind_part<MlpSublayer>(m, "Mlp", make_mlp, "up_proj"_a, "down_proj"_a, "inner"_a, "activation"_a, "gates"_a,
                         "router"_a = nb::none());
  bind_part<Layer>(m, "Layer", make_layer, "attention"_a, "mlp"_a, "before_attention"_a, "before_mlp"_a,
                   "after_attention"_a = nb::none(), "after_mlp"_a = nb::none(), "scale"_a = 1.0f);
  bind_part<OutputLayer>(m, "OutputLayer", make_output, "linear"_a, "vocabulary"_a, "divisor"_a = 1.0f,
                         "softcap"_a = 0.0f);
  bind_part<Model>(m, "Model", make_model, "rank"_a, "hidden"_a, "tokens"_a.none(), "positions"_a = nb::none(),
                   "input_scale"_a = 1.0f, "rotaries"_a, "layers"_a, "final_norm"_a, "output"_a = nb::none(),
                   "has_last_layer"_a = true);
}

}  // namespace anyshard
