#pragma once

#include <cstdint>

#include "kernels/kernel_set.h"

// A hash of the logits, the samples and the log-probabilities of a fixed model, which takes a fixed text in steps of
// this many tokens.
uint64_t decoder_digest(const anyshard::KernelSet& kernel_set, int64_t threads, int64_t step_tokens);
