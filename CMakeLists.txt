cmake_minimum_required(VERSION 3.20)
project(anyshard LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  unset(CMAKE_CXX_COMPILER CACHE)
  message(FATAL_ERROR "anyshard needs a C++20 compiler (GCC 11 or Clang 14, or newer). "
                      "On Debian or Ubuntu: apt install g++. On Fedora: dnf install gcc-c++.")
endif()
enable_language(CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

option(ANYSHARD_MODULE "Build the Python module" ON)
option(ANYSHARD_CHECKS "Build the program that checks the kernels without Python" OFF)
option(ANYSHARD_EMULATED_KERNELS "Let that program check AVX-512's vector width on any CPU" OFF)
set(ANYSHARD_ONLY_ISA "" CACHE STRING "Build only this instruction set, beside the portable kernels")

# Every target of this project gets these.
add_library(settings INTERFACE)
target_include_directories(settings INTERFACE csrc)
target_compile_options(settings INTERFACE -Wall -Wextra)

# An object library, so that the linker keeps the blocks, which register themselves and which nothing else names.
file(GLOB decoder CONFIGURE_DEPENDS csrc/decoder/*.cpp csrc/decoder/blocks/*.cpp)
add_library(core OBJECT csrc/kernels/kernel_set.cpp csrc/kernels/pool.cpp csrc/kernels/team.cpp
                        csrc/kernels/isa/portable.cpp ${decoder})
find_package(Threads REQUIRED)
target_link_libraries(core PUBLIC settings Threads::Threads)
set_target_properties(core PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
# Without contraction every CPU gets the same bits.
target_compile_options(core PRIVATE -ffp-contract=off -fno-math-errno)

# Only an instruction set's own file is built with its flags, so the library loads on any CPU.
function(add_isa name)
  if(ANYSHARD_ONLY_ISA AND NOT ANYSHARD_ONLY_ISA STREQUAL name)
    return()
  endif()
  string(TOUPPER ${name} macro)
  set_property(SOURCE csrc/kernels/kernel_set.cpp APPEND PROPERTY COMPILE_DEFINITIONS ANYSHARD_HAS_${macro})
  target_sources(core PRIVATE csrc/kernels/isa/${name}.cpp)
  set_source_files_properties(csrc/kernels/isa/${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_isa(avx2 -mavx2 -mfma -mf16c)
  add_isa(avx_vnni -mavx2 -mavxvnni -mfma -mf16c)
  add_isa(avx512_vnni -mavx512f -mavx512bw -mavx512vnni -mfma -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  # GCC moves loads far ahead, until the register tile spills.
  set(in_order $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  add_isa(neon_dot -march=armv8.2-a+dotprod ${in_order})
  add_isa(neon_i8mm -march=armv8.2-a+dotprod+i8mm ${in_order})
endif()

if(ANYSHARD_MODULE)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS csrc/bindings/module.cpp csrc/bindings/buffer.cpp
                      csrc/bindings/kernels.cpp csrc/bindings/model.cpp csrc/bindings/block.cpp
                      csrc/bindings/decoder.cpp)
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    target_sources(_native PRIVATE csrc/bindings/comm.cpp csrc/comm/channel.cpp csrc/comm/network.cpp)
  endif()
  target_link_libraries(_native PRIVATE core ${CMAKE_DL_LIBS})
  install(TARGETS _native LIBRARY DESTINATION anyshard)
endif()

if(ANYSHARD_CHECKS)
  add_executable(check_kernels tests/native/check_kernels.cpp tests/native/check_forms.cpp
                               tests/native/decoder_digest.cpp)
  target_link_libraries(check_kernels PRIVATE core)
  if(ANYSHARD_EMULATED_KERNELS)
    target_sources(core PRIVATE tests/native/emulated_kernels.cpp)
    set_source_files_properties(tests/native/emulated_kernels.cpp PROPERTIES COMPILE_OPTIONS -Wno-psabi)
    target_compile_definitions(check_kernels PRIVATE ANYSHARD_EMULATED_KERNELS)
  endif()
endif()
