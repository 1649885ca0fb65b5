find_package(OpenMP REQUIRED COMPONENTS CXX)

set(loops common/parallel.cpp)
if(TENON_SANITIZE STREQUAL thread)
  set(loops ${PROJECT_SOURCE_DIR}/tests/cpp/plain_threads.cpp)
endif()

# These hold no vector code, so every module shares one build of them.
add_library(tenon_cpu_common OBJECT ${loops} quant/recode.cpp gemm/shuffle.cpp)
set_target_properties(tenon_cpu_common PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_include_directories(tenon_cpu_common PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(tenon_cpu_common PRIVATE OpenMP::OpenMP_CXX)

file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS *.cpp)
list(FILTER kernel_sources EXCLUDE REGEX "/(parallel|recode|shuffle)\\.cpp$")

# One build of the kernels. The compiler flags that follow the name choose what simd.h is made of.
function(tenon_add_cpu_backend name)
  tenon_add_backend(${name} ${kernel_sources})
  # Without contraction, a formula gives the same bits wherever it is inlined. Loops that matter are
  # vectorised and unrolled in the source, so -O3 would only add compile time.
  target_compile_options(tenon_${name} PRIVATE -ffp-contract=off -fno-math-errno
                         $<$<CONFIG:Release>:-O2> ${ARGN})
  target_link_libraries(tenon_${name} PRIVATE tenon_cpu_common)
  install(TARGETS tenon_${name} LIBRARY DESTINATION lib)
endfunction()

tenon_add_cpu_backend(cpu_portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  tenon_add_cpu_backend(cpu_avx2 ${avx2})
  tenon_add_cpu_backend(cpu_avx512 ${avx512})
  # Every processor that has the bf16 instructions also has VNNI.
  tenon_add_cpu_backend(cpu_avx512_bf16 ${avx512} -mavx512bf16 -mavx512vnni)
endif()
