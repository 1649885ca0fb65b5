# The host wave models: the GPU kernels compiled as plain C++, as back ends that take CPU tensors. Not installed.
set_source_files_properties(${TENON_GPU_SOURCES} ${TENON_HOPPER_SOURCES} PROPERTIES LANGUAGE CXX)

# A wide access to a misaligned address traps, as it does on a GPU.
add_library(tenon_model_options INTERFACE)
target_include_directories(tenon_model_options INTERFACE ${PROJECT_SOURCE_DIR}/tests)
target_compile_definitions(tenon_model_options INTERFACE TENON_WAVE_MODEL)
target_compile_options(tenon_model_options INTERFACE
  -O2 -fno-strict-aliasing -fsanitize=alignment -fsanitize-undefined-trap-on-error)

add_library(tenon_wave_model OBJECT scheduler.cpp hardware.cpp cdna_hardware.cpp ceiling.cpp)
set_target_properties(tenon_wave_model PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_include_directories(tenon_wave_model PUBLIC
  ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tests)
target_compile_options(tenon_wave_model PRIVATE -O3 -fno-strict-aliasing)
if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")  # See fiber.h.
  find_package(Boost REQUIRED CONFIG COMPONENTS context)
  target_link_libraries(tenon_wave_model PUBLIC Boost::context)
endif()

foreach(model cuda gfx942 gfx950)
  tenon_add_backend(model_${model} ${TENON_GPU_SOURCES})
  target_link_libraries(tenon_model_${model} PRIVATE tenon_model_options tenon_wave_model)
endforeach()
target_sources(tenon_model_cuda PRIVATE ${TENON_HOPPER_SOURCES} hopper_hardware.cpp)
target_compile_definitions(tenon_model_gfx950 PRIVATE TENON_GFX950)
foreach(model gfx942 gfx950)
  target_compile_definitions(tenon_model_${model} PRIVATE TENON_MODEL_AMD)
  if(NOT TENON_SANITIZE)  # Its guards lie between the variables.
    target_compile_options(tenon_model_${model} PRIVATE -fdata-sections)
    target_link_options(tenon_model_${model} PRIVATE LINKER:-T,${CMAKE_CURRENT_SOURCE_DIR}/shared_memory.ld)
  endif()
endforeach()

# model_gfx942 again, with its kernels under AddressSanitizer. The scheduler is not instrumented, and a kernel's
# frames all return, so no fiber's stack is left poisoned and the switches need no annotations.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND NOT TENON_SANITIZE)
  tenon_add_backend(model_asan ${TENON_GPU_SOURCES})
  set_target_properties(tenon_model_asan PROPERTIES COMPILE_DEFINITIONS
    "TENON_BACKEND_NAME=\"model_gfx942\";TENON_WAVE_MODEL;TENON_MODEL_AMD")
  target_compile_options(tenon_model_asan PRIVATE -Og -g1 -fno-strict-aliasing -fsanitize=address)
  target_link_options(tenon_model_asan PRIVATE -fsanitize=address)
  target_link_libraries(tenon_model_asan PRIVATE tenon_wave_model)
endif()

# -DTENON_SKIP_MODELS=LIST leaves those models unbuilt. It is not kept in the cache, or they would go stale unseen.
foreach(model IN ITEMS ${TENON_SKIP_MODELS})
  set_target_properties(tenon_model_${model} PROPERTIES EXCLUDE_FROM_ALL ON)
endforeach()
unset(TENON_SKIP_MODELS CACHE)
