# libtenon_cuda.so: src/gpu/ for each architecture, and src/hopper/ if sm_90a is among them.
set(default_architectures 80 90a)
execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
  OUTPUT_VARIABLE cards RESULT_VARIABLE no_driver ERROR_QUIET)
string(REGEX MATCHALL "[0-9]+\\.[0-9]" cards "${cards}")
if(cards AND NOT no_driver)
  string(REPLACE "9.0" "90a" cards "${cards}")
  string(REPLACE "." "" default_architectures "${cards}")
  list(REMOVE_DUPLICATES default_architectures)
endif()
set(TENON_CUDA_ARCHITECTURES "${default_architectures}" CACHE STRING
  "CUDA architectures, 80 or later; the default is the cards present, or 80;90a without any")

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  find_program(CMAKE_CUDA_COMPILER nvcc PATHS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES bin REQUIRED)
endif()
set(CMAKE_CUDA_ARCHITECTURES OFF)  # CMake 3.25 does not know 90a.
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.2)
  message(FATAL_ERROR "Tenon needs CUDA 12.2 or later, and ${CMAKE_CUDA_COMPILER} is ${CMAKE_CUDA_COMPILER_VERSION}. "
    "Name another in CUDACXX and build in a new folder, or set TENON_GPU=none.")
elseif(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.5 AND 90a IN_LIST TENON_CUDA_ARCHITECTURES)
  message(FATAL_ERROR "Tenon's Hopper kernels need CUDA 12.5 or later, and ${CMAKE_CUDA_COMPILER} is "
    "${CMAKE_CUDA_COMPILER_VERSION}. Name another in CUDACXX and build in a new folder, or leave 90a out of "
    "TENON_CUDA_ARCHITECTURES.")
endif()
unset(CMAKE_CUDA_STANDARD_DEFAULT)  # CMake 3.25.1 cannot ask nvcc for C++20, so the flag is given by hand.

tenon_add_backend(cuda)
set_target_properties(tenon_cuda PROPERTIES LINKER_LANGUAGE CUDA)
install(TARGETS tenon_cuda LIBRARY DESTINATION lib)

function(tenon_add_cuda_kernels name)
  add_library(${name} OBJECT ${ARGN})
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON
    EXPORT_COMPILE_COMMANDS OFF)  # clang-tidy cannot read nvcc's.
  target_include_directories(${name} PRIVATE include src)
  target_compile_definitions(${name} PRIVATE TENON_BACKEND_NAME="cuda")
  # A spill is a warning but never an error: docs/design/gemm.md says where a few words spill.
  target_compile_options(${name} PRIVATE
    -std=c++20 $<IF:$<BOOL:${TENON_WERROR}>,-Werror=all-warnings,-Xptxas=-warn-spills>)
  target_link_libraries(tenon_cuda PRIVATE ${name})
endfunction()

# The portable kernels use no feature of a single architecture, so the last target's PTX serves all later cards.
tenon_add_cuda_kernels(tenon_cuda_gpu ${TENON_GPU_SOURCES})
list(TRANSFORM TENON_CUDA_ARCHITECTURES REPLACE "[af]$" "" OUTPUT_VARIABLE targets)
list(REMOVE_DUPLICATES targets)
list(SORT targets COMPARE NATURAL)
foreach(target IN LISTS targets)
  if(target LESS 80)
    message(FATAL_ERROR "Tenon needs sm_80 or later, not sm_${target}; set TENON_GPU=none")
  endif()
  target_compile_options(tenon_cuda_gpu PRIVATE -gencode=arch=compute_${target},code=sm_${target})
endforeach()
list(GET targets -1 last)
target_compile_options(tenon_cuda_gpu PRIVATE -gencode=arch=compute_${last},code=compute_${last})

if(90a IN_LIST TENON_CUDA_ARCHITECTURES)
  tenon_add_cuda_kernels(tenon_cuda_hopper ${TENON_HOPPER_SOURCES})
  target_compile_options(tenon_cuda_hopper PRIVATE -gencode=arch=compute_90a,code=sm_90a)
  if(TENON_WERROR)
    set_property(TARGET tenon_cuda_hopper PROPERTY CUDA_COMPILER_LAUNCHER
      ${PROJECT_SOURCE_DIR}/cmake/refuse-serialised-wgmma ${CMAKE_CUDA_COMPILER_LAUNCHER})
  endif()
endif()
