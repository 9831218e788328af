cmake_minimum_required(VERSION 3.18)
project(loadstone LANGUAGES CXX)

if(MSVC)
  message(FATAL_ERROR "Loadstone's kernels use GNU vector extensions. Build with GCC 11+ or Clang 14+; on Windows, in WSL.")
endif()

# A Mac can build for the other kind of Mac, and CMake then still names this one's processor.
if(APPLE AND CMAKE_OSX_ARCHITECTURES)
  if(CMAKE_OSX_ARCHITECTURES MATCHES ";")
    message(FATAL_ERROR "Loadstone's kernels are built for one architecture at a time. Name only one in ARCHFLAGS.")
  endif()
  set(CMAKE_SYSTEM_PROCESSOR ${CMAKE_OSX_ARCHITECTURES})
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# Results must not depend on which loop computed them, so the compiler may not fuse operations by itself.
set(KERNEL_OPTIONS -O3 -Wall -Wextra -ffp-contract=off -fno-math-errno -fno-strict-aliasing)

file(GLOB_RECURSE SOURCES CONFIGURE_DEPENDS kernels/*.cpp)
list(FILTER SOURCES EXCLUDE REGEX "/kernels/(compute|quantise|sampling)/[^/]*$")
nanobind_add_module(_kernels NOMINSIZE ${SOURCES})
target_include_directories(_kernels PRIVATE kernels)
target_compile_options(_kernels PRIVATE ${KERNEL_OPTIONS})
target_link_libraries(_kernels PRIVATE Threads::Threads)

# Compiles the arithmetic once more, with the given flags, into the table `NAME_kernels`.
function(add_instruction_set name layer)
  add_library(${name} OBJECT kernels/compute/table.cpp kernels/compute/attention_table.cpp)
  target_include_directories(${name} PRIVATE kernels)
  target_compile_definitions(${name} PRIVATE KERNEL_TABLE=${name}_kernels ATTENTION_TABLE=${name}_attention
                             VECTOR_LAYER="simd/${layer}.h")
  target_compile_options(${name} PRIVATE ${KERNEL_OPTIONS} ${ARGN})
  target_link_libraries(_kernels PRIVATE ${name})
endfunction()

add_instruction_set(portable portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(AVX2 -mavx2 -mfma -mf16c)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_instruction_set(avx2 avx2 ${AVX2})
  add_instruction_set(avx512 avx512 ${AVX512})
  add_instruction_set(avx512_vnni avx512 ${AVX512} -mavx512vnni)
  target_compile_definitions(_kernels PRIVATE HAS_X86_KERNELS)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_instruction_set(neon neon -march=armv8.2-a+dotprod)
  # Or GCC moves a tile's loads to its start, and then runs out of registers.
  target_compile_options(neon PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  target_compile_definitions(_kernels PRIVATE HAS_ARM_KERNELS)
endif()

install(TARGETS _kernels LIBRARY DESTINATION loadstone/backends/native)
add_subdirectory(kernels/quantise)
add_subdirectory(kernels/sampling)
