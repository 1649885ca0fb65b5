# Sets TENON_ROCM, unless the user has: $ROCM_PATH, else /opt/rocm, else the ROCm whose hipconfig is on the path.
if(NOT TENON_ROCM)
  set(TENON_ROCM /opt/rocm)
  find_program(hipconfig hipconfig NO_CACHE)
  if(NOT "$ENV{ROCM_PATH}" STREQUAL "")
    set(TENON_ROCM $ENV{ROCM_PATH})
  elseif(NOT EXISTS /opt/rocm AND hipconfig)
    execute_process(COMMAND ${hipconfig} --rocmpath
      OUTPUT_VARIABLE reported OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
    if(EXISTS ${reported}/llvm OR EXISTS ${reported}/lib/llvm)  # A distribution's HIP has no compiler of its own.
      set(TENON_ROCM ${reported})
    endif()
  endif()
endif()
