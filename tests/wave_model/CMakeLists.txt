# The host wave models: the GPU kernels compiled as plain C++, as back ends that take CPU tensors. Not installed.
find_package(Boost REQUIRED CONFIG COMPONENTS context)
set_source_files_properties(${TENON_GPU_SOURCES} ${TENON_HOPPER_SOURCES} PROPERTIES LANGUAGE CXX)

# A wide access to a misaligned address traps, as it does on a GPU.
add_library(tenon_model_options INTERFACE)
target_include_directories(tenon_model_options INTERFACE ${PROJECT_SOURCE_DIR}/tests)
target_compile_definitions(tenon_model_options INTERFACE TENON_WAVE_MODEL)
target_compile_options(tenon_model_options INTERFACE
  -O2 -fno-strict-aliasing -fsanitize=alignment -fsanitize-undefined-trap-on-error)

add_library(tenon_wave_model OBJECT scheduler.cpp hardware.cpp cdna_hardware.cpp)
set_target_properties(tenon_wave_model PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_include_directories(tenon_wave_model PUBLIC
  ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tests)
target_compile_options(tenon_wave_model PRIVATE -O3 -fno-strict-aliasing)
target_link_libraries(tenon_wave_model PUBLIC Boost::context)

foreach(model cuda gfx942 gfx950)
  tenon_add_backend(model_${model} ${TENON_GPU_SOURCES})
  target_link_libraries(tenon_model_${model} PRIVATE tenon_model_options tenon_wave_model)
endforeach()
target_compile_definitions(tenon_model_gfx942 PRIVATE TENON_MODEL_AMD)
target_compile_definitions(tenon_model_gfx950 PRIVATE TENON_MODEL_AMD TENON_GFX950)
target_compile_definitions(tenon_model_cuda PRIVATE TENON_HOPPER)
target_sources(tenon_model_cuda PRIVATE ${TENON_HOPPER_SOURCES} hopper_hardware.cpp)
