#include "bindings.h"

NB_MODULE(_native, m) {
  nanobind::set_leak_warnings(false);
  anyshard::bind_kernels(m);
  anyshard::bind_model(m);
  anyshard::bind_block(m);
  anyshard::bind_decoder(m);
#if defined(__linux__)
  anyshard::bind_comm(m);
#endif
}
