// The parts of the Python module. They check every argument, so that the rest of the C++ need not.
#pragma once

#include <nanobind/nanobind.h>

namespace anyshard {

namespace nb = nanobind;

void bind_block(nb::module_& m);
void bind_comm(nb::module_& m);
void bind_decoder(nb::module_& m);
void bind_kernels(nb::module_& m);
void bind_model(nb::module_& m);

}  // namespace anyshard
