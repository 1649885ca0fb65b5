# The AMD back end, libtenon_hip.so: src/gpu/ compiled as HIP.
#
# TENON_ROCM is a ROCm installation, or a prefix with only ROCm's runtime and device libraries, which is then
# used with the system's clang 22 and HIP headers. CMake's own HIP language rejects that mix, so both go
# through custom commands.
set(default_rocm /opt/rocm)
if(DEFINED ENV{ROCM_PATH})
  set(default_rocm $ENV{ROCM_PATH})
endif()
set(TENON_ROCM ${default_rocm} CACHE PATH "ROCm, or a prefix with its runtime and device libraries")
set(TENON_HIP_ARCHITECTURES gfx942 gfx950 CACHE STRING "AMD targets; name gfx942 alone for a ROCm without gfx950")

find_library(hip_runtime amdhip64 PATHS ${TENON_ROCM}/lib NO_DEFAULT_PATH NO_CACHE)
find_program(hip_compiler clang++ PATHS ${TENON_ROCM}/llvm/bin ${TENON_ROCM}/lib/llvm/bin
  NO_DEFAULT_PATH NO_CACHE)
if(hip_compiler)
  set(hip_flags --rocm-path=${TENON_ROCM})
else()
  find_program(hip_compiler clang++-22 NO_CACHE)
  set(hip_flags --rocm-device-lib-path=${TENON_ROCM}/lib/amdgcn/bitcode
    -include ${CMAKE_CURRENT_LIST_DIR}/hip_compat.h)
endif()
if(NOT hip_runtime OR NOT hip_compiler)
  message(FATAL_ERROR "Found no HIP runtime and compiler for TENON_ROCM=${TENON_ROCM}. "
    "Set it to a ROCm installation, or run `make amd`, which sets up a toolchain.")
endif()

list(TRANSFORM TENON_HIP_ARCHITECTURES PREPEND --offload-arch= OUTPUT_VARIABLE hip_targets)
list(APPEND hip_flags ${hip_targets}
  -mcode-object-version=5  # Runtimes before ROCm 6.3 cannot load clang's default, version 6.
  -std=c++20 -O3 -DNDEBUG -fPIC -fvisibility=hidden -Wall -Wextra
  -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src "-DTENON_BACKEND_NAME=\"hip\"")
if(TENON_WERROR)
  list(APPEND hip_flags -Werror)
endif()

set(hip_objects)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/hip)
foreach(source IN LISTS TENON_GPU_SOURCES)
  cmake_path(GET source FILENAME name)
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
target_link_libraries(tenon_hip PRIVATE ${hip_runtime})
install(TARGETS tenon_hip LIBRARY DESTINATION lib)
