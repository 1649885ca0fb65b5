# The AMD back end, libtenon_hip.so: src/gpu/ compiled as HIP.
#
# TENON_ROCM is a ROCm installation, or a prefix with only ROCm's runtime and device libraries, which is then
# used with TENON_HIP_COMPILER and the system's HIP headers. CMake's own HIP language rejects that mix, so both go
# through custom commands.
include(${CMAKE_CURRENT_LIST_DIR}/hip_find.cmake)
set(TENON_HIP_ARCHITECTURES auto CACHE STRING
  "AMD targets: auto (each that the compiler can build), or a list of gfx942 and gfx950")
set(TENON_HIP_COMPILER clang++-22 CACHE STRING "The clang for a TENON_ROCM that has none, as a list with its arguments")

find_library(hip_runtime amdhip64 PATHS ${TENON_ROCM}/lib NO_DEFAULT_PATH NO_CACHE)
find_program(hip_compiler clang++ PATHS ${TENON_ROCM}/llvm/bin ${TENON_ROCM}/lib/llvm/bin
  NO_DEFAULT_PATH NO_CACHE)
if(hip_compiler)
  set(hip_flags --rocm-path=${TENON_ROCM})
else()
  set(hip_flags ${TENON_HIP_COMPILER})
  list(POP_FRONT hip_flags clang)
  find_program(hip_compiler ${clang} NO_CACHE)
  list(APPEND hip_flags --rocm-device-lib-path=${TENON_ROCM}/lib/amdgcn/bitcode
    -include ${CMAKE_CURRENT_LIST_DIR}/hip_compat.h)
endif()
if(NOT hip_runtime OR NOT hip_compiler)
  message(FATAL_ERROR "Found no HIP runtime and compiler for TENON_ROCM=${TENON_ROCM}. "
    "Set it to a ROCm installation, or run `make amd`, which sets up a toolchain.")
endif()

list(APPEND hip_flags
  -mcode-object-version=5  # Runtimes before ROCm 6.3 cannot load clang's default, version 6.
  -std=c++20 -O3 -DNDEBUG -fPIC -fvisibility=hidden -Wall -Wextra
  # Pairs of fp32 cost registers, and with clang 20 and 23 scratch too. A later -O3 would undo this.
  -fno-slp-vectorize
  -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src "-DTENON_BACKEND_NAME=\"hip\"")

set(hip_targets ${TENON_HIP_ARCHITECTURES})
if(hip_targets STREQUAL auto)
  set(hip_targets gfx942 gfx950)
endif()
foreach(target IN LISTS hip_targets)
  if(NOT target MATCHES "^gfx(942|950)$")
    message(FATAL_ERROR "TENON_HIP_ARCHITECTURES names '${target}', expected auto, gfx942 or gfx950")
  endif()
  execute_process(
    COMMAND ${hip_compiler} ${hip_flags} --offload-arch=${target} --cuda-device-only -S -o /dev/null
            -x hip ${CMAKE_CURRENT_LIST_DIR}/hip_probe.cu
    RESULT_VARIABLE failed ERROR_VARIABLE errors)
  if(failed AND target STREQUAL gfx950 AND TENON_HIP_ARCHITECTURES STREQUAL auto)
    string(REGEX MATCH "error: [^\n]*" reason "${errors}")
    message(WARNING "Building for gfx942 alone; gfx950 needs ROCm 7. ${hip_compiler} reports ${reason}")
    list(REMOVE_ITEM hip_targets gfx950)
  elseif(failed)
    message(FATAL_ERROR "${hip_compiler} cannot compile for ${target}. "
      "TENON_GPU=none builds without the AMD back end.\n${errors}")
  endif()
endforeach()
list(JOIN hip_targets " and " hip_target_names)
message(STATUS "AMD back end: ${hip_target_names}, with ${hip_compiler}")

list(TRANSFORM hip_targets PREPEND --offload-arch=)
list(APPEND hip_flags ${hip_targets} "-DTENON_HIP_TARGETS=\"${hip_target_names}\"")
if(TENON_WERROR)
  # An array that leaves the registers then goes to scratch, where the check of the machine code finds it.
  list(APPEND hip_flags -Werror -mllvm -disable-promote-alloca-to-lds)
endif()

find_program(ccache ccache NO_CACHE)
if(ccache)
  # The compiler's list of headers then stands in for three runs of the preprocessor.
  list(PREPEND hip_compiler ${CMAKE_COMMAND} -E env CCACHE_DEPEND=1 ${ccache})
endif()

set(hip_objects)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/hip)
foreach(source IN LISTS TENON_GPU_SOURCES)
  cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${PROJECT_SOURCE_DIR}/src/gpu OUTPUT_VARIABLE name)
  string(REPLACE / . name ${name})
  set(object ${PROJECT_BINARY_DIR}/hip/${name}.o)
  add_custom_command(OUTPUT ${object}
    COMMAND ${hip_compiler} ${hip_flags} -MD -MF ${object}.d -o ${object} -x hip -c ${source}
    DEPENDS ${source}
    DEPFILE ${object}.d
    COMMENT "Building HIP object hip/${name}.o"
    VERBATIM)
  list(APPEND hip_objects ${object})
endforeach()

tenon_add_backend(hip ${hip_objects})
set_target_properties(tenon_hip PROPERTIES LINKER_LANGUAGE CXX INSTALL_RPATH_USE_LINK_PATH ON)
target_link_libraries(tenon_hip PRIVATE ${hip_runtime} ${CMAKE_DL_LIBS})
install(TARGETS tenon_hip LIBRARY DESTINATION lib)
