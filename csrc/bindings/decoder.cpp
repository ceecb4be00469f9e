// The decoder's step, its KV cache and its sampler.
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "checks.h"
#include "decoder/sampler.h"
#include "decoder/step.h"
#include "owning.h"
#include "unlocked.h"

#if defined(__linux__)
#include "comm/channel.h"
#include "comm/network.h"
#endif

namespace anyshard {
namespace {

using namespace nb::literals;

// A Segment, with the numbers of its pages.
struct PagedSegment {
  std::vector<int64_t> pages;
  int64_t first_slot, count, outputs;
  std::vector<uint64_t> unmasked;
};

std::vector<char*> pages_for(Cache& cache, const std::vector<int64_t>& numbers, int64_t first_slot, int64_t count) {
  require(is_size(first_slot) && is_size(count) && first_slot + count <= std::ssize(numbers) * kTileTokens,
          "the tokens do not fit their pages");
  std::vector<char*> pages;
  for (const int64_t number : numbers) pages.push_back(cache.page(number));
  return pages;
}

Segment checked_segment(Cache& cache, const PagedSegment& given) {
  require(0 <= given.outputs && given.outputs <= given.count, "a segment has more outputs than tokens");
  require(given.unmasked.empty() || given.unmasked.size() == given.pages.size(), "a mask needs a word for each page");
  return {pages_for(cache, given.pages, given.first_slot, given.count), given.unmasked, given.first_slot, given.count,
          given.outputs};
}

void require_in_table(const std::vector<int64_t>& ids, const Embedding& table, const char* what) {
  const int64_t size = total_of(table.rows);
  for (const int64_t id : ids) {
    if (0 <= id && id < size) continue;
    throw std::out_of_range(std::string(what) + " " + std::to_string(id) + " is outside the table of " +
                            std::to_string(size));
  }
}

std::span<const char> bytes_of(std::span<const float> x) {
  return {reinterpret_cast<const char*>(x.data()), x.size_bytes()};
}
std::span<char> bytes_of(std::span<float> x) { return {reinterpret_cast<char*>(x.data()), x.size_bytes()}; }

// Takes all ranks' floats, end to end.
void hand_out(const float* all, const Counts& counts, const Receive& receive) {
  for (int64_t rank = 0; rank < std::ssize(counts); all += counts[rank++])
    receive(rank, 0, std::span(all, counts[rank]));
}

// `peers` is a Channel, a Network, or a function that takes a rank's bytes and each rank's count of floats.
AllGather all_gather_through(nb::handle peers, const std::function<void()>& check_buffers) {
#if defined(__linux__)
  constexpr const char* kLabel = "a step of the decoder";
  if (nb::isinstance<Channel>(peers)) {
    Channel& channel = nb::cast<Channel&>(peers);
    return [&channel](std::span<const float> own, const Counts& counts, const Receive& receive) {
      std::vector<Route> routes;
      for (const int64_t count : counts) routes.push_back({0, std::ssize(own) * 4, count * 4});
      channel.all_to_all(kLabel, bytes_of(own), routes, [&](int rank, int64_t offset, std::span<const char> piece) {
        receive(rank, offset / 4, {reinterpret_cast<const float*>(piece.data()), piece.size() / 4});
      });
    };
  }
  if (nb::isinstance<Network>(peers)) {
    Network& network = nb::cast<Network&>(peers);
    return [&network](std::span<const float> own, const Counts& counts, const Receive& receive) {
      Rows all;
      all.resize(1, total_of(counts));
      Counts bytes = counts;
      for (int64_t& count : bytes) count *= 4;
      network.all_gather(kLabel, bytes_of(own), bytes, bytes_of(std::span(all[0], all[1])));
      hand_out(all[0], counts, receive);
    };
  }
#endif
  return [peers, check_buffers](std::span<const float> own, const Counts& counts, const Receive& receive) {
    nb::gil_scoped_acquire gil;
    if (!gil.is_valid()) throw std::runtime_error("Python is shutting down");
    const Buffer gathered(peers(nb::bytearray(own.data(), own.size_bytes()), counts), "the gathered tensor");
    hand_out(gathered.floats(total_of(counts)), counts, receive);
    check_buffers();
  };
}

int64_t result_width(const Model& model) {
  return model.output ? total_of(model.output->vocabulary) : model.hidden_size();
}

// Runs `work` without the GIL. Returns how many floats this rank sent in each collective.
Counts run_unlocked(const Owning<Model>& owning, const Buffer& out, int64_t threads, nb::handle peers,
                    const std::function<void(const AllGather&)>& work) {
  require(1 <= threads && threads <= kMaxThreads, "the number of threads is impossible");
  require(owning.part.ranks() == 1 || !peers.is_none(), "a split model needs its other ranks");
  // Python code may have freed any storage since the model was made, or may do so in a collective.
  const auto check_buffers = [&] {
    owning.owner.require_unmoved();
    out.require_unmoved();
  };
  check_buffers();
  Counts sent;
  const AllGather all_gather = all_gather_through(peers, check_buffers);
  const Unlocked unlocked;
  work([&](std::span<const float> own, const Counts& counts, const Receive& receive) {
    sent.push_back(std::ssize(own));
    all_gather(own, counts, receive);
  });
  return sent;
}

Counts step(const KernelSet& kernel_set, const Owning<Model>& owning, Cache& cache,
            const std::vector<PagedSegment>& segments, nb::handle inputs, std::vector<int64_t> positions,
            nb::handle out_tensor, int64_t threads, nb::handle peers) {
  const Model& model = owning.part;
  check_cache(model, cache.shape());

  Batch batch{&cache.shape(), {}, std::move(positions), {}, nullptr};
  int64_t rows = 0, outputs = 0;
  for (const PagedSegment& segment : segments) {
    batch.segments.push_back(checked_segment(cache, segment));
    rows += segment.count;
    outputs += segment.outputs;
  }
  require(rows > 0 && rows == batch.rows(), "a step needs tokens, and a position for each");
  if (model.positions) require_in_table(batch.positions, *model.positions, "position");
  std::optional<Buffer> embeddings;
  if (nb::isinstance<nb::list>(inputs)) {
    require(nb::try_cast(inputs, batch.tokens) && std::ssize(batch.tokens) == rows, "the ids do not fit the segments");
    require(model.tokens.has_value(), "only the first stage takes ids");
    require_in_table(batch.tokens, *model.tokens, "id");
  } else {
    batch.embeddings = embeddings.emplace(inputs, "the input").floats(checked_product({rows, model.hidden_size()}));
  }
  const Buffer out(out_tensor, "the output");
  const int64_t width = model.is_whole() ? result_width(model) : model.hidden_size();
  float* result = out.writable_floats(checked_product({model.has_last_layer ? outputs : rows, width}));
  if (embeddings) embeddings->require_unmoved();
  return run_unlocked(owning, out, threads, peers, [&](const AllGather& all_gather) {
    run_step(kernel_set, threads, model, batch, all_gather, result);
  });
}

Counts finish(const KernelSet& kernel_set, const Owning<Model>& owning, nb::handle residual_tensor,
              nb::handle out_tensor, int64_t threads, nb::handle peers) {
  const Model& model = owning.part;
  const Buffer residual(residual_tensor, "the input"), out(out_tensor, "the output");
  const int64_t rows = std::ssize(residual.floats()) / model.hidden_size();
  const float* input = residual.floats(rows * model.hidden_size());
  float* result = out.writable_floats(checked_product({rows, result_width(model)}));
  residual.require_unmoved();
  return run_unlocked(owning, out, threads, peers, [&](const AllGather& all_gather) {
    finish_step(kernel_set, threads, model, input, rows, all_gather, result);
  });
}

void init_cache(Cache* self, const std::vector<std::tuple<int64_t, int64_t, int>>& given) {
  std::vector<CacheLayer> layers;
  for (const auto& [kv_heads, head_dim, bits] : given) layers.push_back({{kv_heads, head_dim}, bits});
  new (self) Cache(std::move(layers));
}

void copy_page(Cache& cache, int64_t source, int64_t target) {
  if (source != target) std::copy_n(cache.page(source), cache.shape().page_bytes(), cache.page(target));
}

// Reads or writes one sequence's keys and values in one layer. The tensors have the shape (KV heads, tokens, head dim).
template <bool IntoCache>
void access_slots(Cache& cache, int64_t layer, const std::vector<int64_t>& page_numbers, int64_t first_slot,
                  nb::handle keys_tensor, nb::handle values_tensor) {
  const CacheShape& shape = cache.shape();
  require(0 <= layer && layer < shape.layers(), "the KV cache has no such layer");
  const auto [kv_heads, head_dim] = shape.kv(layer);
  const Buffer key_buffer(keys_tensor, "the tensor of keys"), value_buffer(values_tensor, "the tensor of values");
  const std::vector<int64_t> sizes = key_buffer.shape();
  if (sizes.size() != 3) key_buffer.fail("must have the shape (KV heads, tokens, head dim)");
  const int64_t tokens = sizes[1], count = checked_product({kv_heads, tokens, head_dim});
  const auto floats_of = [count](const Buffer& buffer) {
    if constexpr (IntoCache) {
      return buffer.floats(count);
    } else {
      return buffer.writable_floats(count);
    }
  };
  const auto keys = floats_of(key_buffer), values = floats_of(value_buffer);
  const std::vector<char*> pages = pages_for(cache, page_numbers, first_slot, tokens);
  static const Kernels& kernels = *supported_kernels().front().second;  // all write the same bits
  for (int64_t head = 0, at = 0; head < kv_heads; ++head) {
    for (int64_t slot = first_slot; slot < first_slot + tokens; ++slot, at += head_dim) {
      const Slot place{head_dim, shape.format(layer), pages[slot / kTileTokens] + shape.tile_offset(layer, head),
                       slot % kTileTokens};
      if constexpr (IntoCache) {
        kernels.write_slot(place, keys + at, values + at);
      } else {
        read_slot(place, keys + at, values + at);
      }
    }
  }
}

std::span<const float> logits_of(const Buffer& buffer) {
  const std::span<const float> logits = buffer.floats();
  if (logits.empty() || logits.size() > INT32_MAX) buffer.fail("is empty, or too long");
  return logits;
}

int64_t sample_token(const KernelSet& kernel_set, nb::handle logits, float temperature, int64_t top_k, float top_p,
                     float min_p, double draw) {
  require(temperature == 0 || (1e-6f <= temperature && temperature <= 1e31f), "the temperature is impossible");
  const Buffer buffer(logits, "the tensor of logits");
  return sample(*kernel_set.kernels, logits_of(buffer), {temperature, top_k, top_p, min_p}, draw);
}

std::vector<float> token_log_probabilities(const KernelSet& kernel_set, nb::handle logits,
                                           const std::vector<int64_t>& tokens) {
  const Buffer buffer(logits, "the tensor of logits");
  const std::span<const float> values = logits_of(buffer);
  for (int64_t token : tokens) require(0 <= token && token < std::ssize(values), "the token has no logit");
  return log_probabilities(*kernel_set.kernels, values, tokens);
}

}  // namespace

void bind_decoder(nb::module_& m) {
  nb::class_<Cache>(m, "Cache")
      .def("__init__", init_cache, "layers"_a)
      .def_ro_static("PAGE_TOKENS", &kTileTokens)
      .def_prop_ro("page_bytes", [](const Cache& self) { return self.shape().page_bytes(); })
      .def("copy_page", copy_page, "source"_a, "target"_a)
      .def("read", access_slots<false>, "layer"_a, "pages"_a, "first_slot"_a, "keys"_a, "values"_a)
      .def("write", access_slots<true>, "layer"_a, "pages"_a, "first_slot"_a, "keys"_a, "values"_a);

  nb::class_<PagedSegment>(m, "Segment")
      .def(nb::init<std::vector<int64_t>, int64_t, int64_t, int64_t, std::vector<uint64_t>>(), nb::kw_only(), "pages"_a,
           "first_slot"_a, "count"_a, "outputs"_a, "unmasked"_a = std::vector<uint64_t>());

  m.def("step", step, "kernel_set"_a, "model"_a, "cache"_a, nb::kw_only(), "segments"_a, "inputs"_a, "positions"_a,
        "out"_a, "threads"_a, "peers"_a.none());
  m.def("finish", finish, "kernel_set"_a, "model"_a, nb::kw_only(), "residual"_a, "out"_a, "threads"_a,
        "peers"_a.none());
  m.def("sample", sample_token, "kernel_set"_a, "logits"_a, nb::kw_only(), "temperature"_a, "top_k"_a, "top_p"_a,
        "min_p"_a, "draw"_a);
  m.def("log_probabilities", token_log_probabilities, "kernel_set"_a, "logits"_a, "tokens"_a);
}

}  // namespace anyshard
