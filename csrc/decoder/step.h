// One step of the decoder: new tokens go through all layers, and into the cache.
#pragma once

#include "batch.h"
#include "gather.h"
#include "model.h"

namespace anyshard {

// Every rank calls it with the same batch, and gets the same rows in `out`: one for each token that gives a result.
// They are logits, or the last hidden states if the model has no output layer.
void run_step(const KernelSet& kernel_set, int64_t threads, const Model& model, const Batch& batch,
              const AllGather& all_gather, float* out);

}  // namespace anyshard
