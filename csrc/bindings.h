// What the Python bindings share. Buffers arrive as addresses; the Python side has checked their sizes.
#pragma once

#include <nanobind/nanobind.h>

namespace anyshard {

namespace nb = nanobind;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

template <class T>
T* at(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

void bind_comm(nb::module_& m);
void bind_decoder(nb::module_& m);
void bind_quant(nb::module_& m);

}  // namespace anyshard
