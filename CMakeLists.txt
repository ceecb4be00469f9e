cmake_minimum_required(VERSION 3.20)
project(anyshard LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

add_library(kernels OBJECT csrc/quant/driver.cpp csrc/quant/isa/portable.cpp)
set_target_properties(kernels PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
# Without contraction every CPU picks the same codes for the same weights.
target_compile_options(kernels PRIVATE -O3 -ffp-contract=off -Wall -Wextra)

# Only an instruction set's own file is built with its flags, so the library loads on any CPU.
function(add_isa name)
  target_sources(kernels PRIVATE csrc/quant/isa/${name}.cpp)
  set_source_files_properties(csrc/quant/isa/${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_isa(avx2 -mavx2 -mfma -mf16c)
  add_isa(avx512_vnni -mavx512f -mavx512bw -mavx512vnni -mfma -mf16c)
endif()

nanobind_add_module(_native csrc/module.cpp)
target_link_libraries(_native PRIVATE kernels)
install(TARGETS _native LIBRARY DESTINATION anyshard)
