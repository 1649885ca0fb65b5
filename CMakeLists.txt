cmake_minimum_required(VERSION 3.25)
project(Tenon VERSION 0.1.0 LANGUAGES CXX)

if((CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12)
   OR (CMAKE_CXX_COMPILER_ID STREQUAL Clang AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 18))  # Clang 17 crashes on AVX-512 BF16.
  message(FATAL_ERROR "Tenon needs g++ 12 or clang 18, or later ones, and ${CMAKE_CXX_COMPILER} is "
    "${CMAKE_CXX_COMPILER_VERSION}. Name another in CXX, and build in a new folder.")
endif()

set(TENON_GPU auto CACHE STRING
  "GPU back ends: auto (for an NVIDIA driver or a ROCm that is present), none, or a list of cuda and hip")
option(TENON_TESTS "Build the C++ tests and the host wave models" OFF)
option(TENON_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
set(CMAKE_INSTALL_RPATH $ORIGIN)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;$<$<BOOL:${TENON_WERROR}>:-Werror>>")
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Wno-restrict>)  # g++ 12 raises it falsely on std::string.
endif()

include(cmake/sanitize.cmake)

# A back end module, libtenon_<name>.so. It exports `tenon_backend` alone, so that the dynamic linker never
# lends its copy of an inline function, built for a wider instruction set, to another module.
function(tenon_add_backend name)
  add_library(tenon_${name} MODULE ${ARGN})
  target_include_directories(tenon_${name} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(tenon_${name} PRIVATE TENON_BACKEND_NAME="${name}")
  target_link_options(tenon_${name} PRIVATE
    LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/backend.map LINKER:-z,defs)
endfunction()

add_custom_target(tenon_commit
  COMMAND ${CMAKE_COMMAND} -DSOURCE=${PROJECT_SOURCE_DIR} -DOUTPUT=${PROJECT_BINARY_DIR}/generated/commit.h
          -P ${PROJECT_SOURCE_DIR}/cmake/commit.cmake
  BYPRODUCTS ${PROJECT_BINARY_DIR}/generated/commit.h)

file(GLOB core_sources CONFIGURE_DEPENDS src/core/*.cpp src/ops/*/*.cpp)
add_library(tenon SHARED ${core_sources})
add_dependencies(tenon tenon_commit)
target_include_directories(tenon
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>
  PRIVATE src ${PROJECT_BINARY_DIR}/generated)
target_compile_features(tenon PUBLIC cxx_std_20)
target_link_libraries(tenon PRIVATE ${CMAKE_DL_LIBS})

file(GLOB_RECURSE binding_sources CONFIGURE_DEPENDS src/torch/*.cpp)
add_library(tenon_torch MODULE ${binding_sources})
target_include_directories(tenon_torch PRIVATE src)
target_link_libraries(tenon_torch PRIVATE tenon ${CMAKE_DL_LIBS})
install(TARGETS tenon EXPORT Tenon LIBRARY DESTINATION lib)
install(TARGETS tenon_torch LIBRARY DESTINATION lib)
if(NOT SKBUILD)
  include(cmake/package.cmake)
endif()

add_subdirectory(src/cpu)

if(TENON_GPU STREQUAL auto)
  set(TENON_GPU "")
  if(EXISTS /dev/nvidiactl)
    list(APPEND TENON_GPU cuda)
  endif()
  include(cmake/hip_find.cmake)
  if(EXISTS ${TENON_ROCM}/include/hip/hip_runtime.h)
    list(APPEND TENON_GPU hip)
  elseif(EXISTS /dev/kfd)
    message(WARNING "Found an AMD driver but no ROCm, so the AMD back end is left out. ROCM_PATH names a ROCm.")
  endif()
endif()
file(GLOB_RECURSE TENON_GPU_SOURCES CONFIGURE_DEPENDS src/gpu/*.cu)
file(GLOB_RECURSE TENON_HOPPER_SOURCES CONFIGURE_DEPENDS src/hopper/*.cu)
foreach(vendor IN LISTS TENON_GPU)
  if(vendor MATCHES "^(cuda|hip)$")
    include(cmake/${vendor}.cmake)
  elseif(NOT vendor STREQUAL none)
    message(FATAL_ERROR "TENON_GPU names '${vendor}', expected auto, none, cuda or hip")
  endif()
endforeach()

if(TENON_TESTS)
  enable_testing()
  add_subdirectory(tests/wave_model)
  add_subdirectory(tests/cpp)
endif()
