// One step of the decoder: new tokens go through all blocks, and into the KV cache.
#pragma once

#include "batch.h"
#include "gather.h"
#include "model.h"

namespace anyshard {

// Every rank calls it with the same batch, and gets the same rows in `out`: one for each token that gives a result.
// They are logits, or the last hidden states if the model has no output layer.
//
// A stage gives the residual stream instead: of all tokens, or after the last layer of those that give a result.
void run_step(const KernelSet& kernel_set, int64_t threads, const Model& model, const Batch& batch,
              const AllGather& all_gather, float* out);

// Turns rows of the residual stream, as the last stage gives them, into what a whole model would have given.
void finish_step(const KernelSet& kernel_set, int64_t threads, const Model& model, const float* residual, int64_t rows,
                 const AllGather& all_gather, float* out);

}  // namespace anyshard
