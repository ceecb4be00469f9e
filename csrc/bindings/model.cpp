// The parts from which Python builds a model for the decoder.
#include "decoder/model.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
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
                           nb::handle column_order, nb::list bias, int64_t stacked, int64_t first_panel,
                           std::optional<int64_t> stored_panels) {
  require(stacked > 0, "a stack needs a weight");
  require(is_size(first_panel), "the first panel is negative or too large");
  const int64_t panels = stored_panels.value_or(first_panel + ceil_div(format.n, kPanel));
  const PackedBuffers packed(codes, scales, column_scales, column_order);
  Linear linear{packed.part(format, stacked, first_panel, panels), {}, stacked, panels};
  Owner owner;
  for (const Buffer& buffer : packed.all) owner.add(buffer);
  for (const nb::handle piece : bias) linear.bias.push_back(owner.add(piece, "the bias").floats());
  return owner.finish(std::move(linear));
}

Owning<Embedding> make_embedding(nb::handle table, Counts rows, float scale, const std::string& dtype) {
  require(dtype == "float32" || dtype == "bfloat16" || dtype == "float16",
          "an embedding's dtype must be float32, bfloat16 or float16");
  Owner owner;
  Embedding embedding{{}, std::move(rows), scale};
  if (nb::isinstance<Owning<Linear>>(table)) {
    const Linear linear = owner.take(nb::cast<const Owning<Linear>&>(table));
    require(linear.stacked == 1, "an embedding cannot be a stack");
    embedding.table = linear.weight;
  } else if (dtype == "float32") {
    embedding.table = owner.add(table, "an embedding").floats();
  } else {
    embedding.table =
        HalfTable{owner.add(table, "an embedding").elements<uint16_t>(DType::kInt16), dtype == "bfloat16"};
  }
  return owner.finish(std::move(embedding));
}

Owning<Rope> make_rope(nb::handle frequencies, float scale) {
  Owner owner;
  return owner.finish(Rope{owner.add(frequencies, "the array of RoPE frequencies").floats(), scale});
}

Owning<OutputLayer> make_output(const Owning<Linear>& linear, Counts vocabulary, float divisor, float softcap) {
  Owner owner;
  return owner.finish(OutputLayer{owner.take(linear), std::move(vocabulary), divisor, softcap});
}

Owning<Model> make_model(int64_t rank, Counts hidden, const Optional<Embedding>& tokens,
                         const Optional<Embedding>& positions, float input_scale, const Several<Rope>& ropes,
                         const Several<ResidualBlock>& blocks, const Owning<Norm>& final_norm,
                         const Optional<OutputLayer>& output, bool has_last_layer) {
  Owner owner;
  Model model{.rank = rank,
              .hidden = std::move(hidden),
              .tokens = owner.take(tokens),
              .positions = owner.take(positions),
              .input_scale = input_scale,
              .ropes = owner.take(ropes),
              .blocks = owner.take(blocks),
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
  bind_part<Norm>(m, "Norm", make_norm, "weight"_a, "bias"_a.none(), "epsilon"_a, "weight_offset"_a,
                  "subtracts_mean"_a);
  bind_part<Linear>(m, "Linear", make_linear, "format"_a, "codes"_a, "scales"_a, "column_scales"_a.none() = nb::none(),
                    "column_order"_a.none() = nb::none(), "bias"_a, "stacked"_a = 1, "first_panel"_a = 0,
                    "stored_panels"_a = nb::none());
  bind_part<Embedding>(m, "Embedding", make_embedding, "table"_a, "rows"_a, "scale"_a = 1.0f, "dtype"_a = "float32");
  bind_part<Rope>(m, "Rope", make_rope, "frequencies"_a, "scale"_a);
  bind_part<OutputLayer>(m, "OutputLayer", make_output, "linear"_a, "vocabulary"_a, "divisor"_a = 1.0f,
                         "softcap"_a = 0.0f);
  bind_part<Model>(m, "Model", make_model, "rank"_a, "hidden"_a, "tokens"_a.none(), "positions"_a = nb::none(),
                   "input_scale"_a = 1.0f, "ropes"_a, "blocks"_a, "final_norm"_a, "output"_a = nb::none(),
                   "has_last_layer"_a = true);
}

}  // namespace anyshard
