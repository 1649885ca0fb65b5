# The host wave models: the GPU kernels compiled as plain C++, as back ends that take CPU tensors. Not installed.
find_package(Boost REQUIRED CONFIG COMPONENTS context)
set_source_files_properties(${TENON_GPU_SOURCES} ${TENON_HOPPER_SOURCES} PROPERTIES LANGUAGE CXX)

# A wide access to a misaligned address traps, as it does on a GPU.
add_library(tenon_model_options INTERFACE)
target_include_directories(tenon_model_options INTERFACE ${PROJECT_SOURCE_DIR}/tests)
target_compile_definitions(tenon_model_options INTERFACE TENON_WAVE_MODEL)
target_compile_options(tenon_model_options INTERFACE
  -O2 -fno-strict-aliasing -fsanitize=alignment -fsanitize-undefined-trap-on-error)
target_link_libraries(tenon_model_options INTERFACE Boost::context)

foreach(model cuda gfx942)
  tenon_add_backend(model_${model} ${TENON_GPU_SOURCES} scheduler.cpp hardware.cpp)
  target_link_libraries(tenon_model_${model} PRIVATE tenon_model_options)
endforeach()
target_compile_definitions(tenon_model_gfx942 PRIVATE TENON_MODEL_GFX942)
target_compile_definitions(tenon_model_cuda PRIVATE TENON_HOPPER)
target_sources(tenon_model_cuda PRIVATE ${TENON_HOPPER_SOURCES} hopper_hardware.cpp)
