#pragma once

#include <cstdint>

#include "kernels/kernel_set.h"

int code_at(const anyshard::Format& f, const uint32_t* codes, int64_t channel, int64_t column);

// Checks every form that is built against scalar arithmetic. Returns a digest of the results, or 0 if any is wrong.
uint64_t check_forms(const anyshard::KernelSet& kernel_set);
