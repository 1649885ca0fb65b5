# TENON_SANITIZE instruments all host code, the wave models included. tools/sanitize builds and runs both forms.
set(TENON_SANITIZE "" CACHE STRING "Sanitizers: address (ASan and UBSan), thread (TSan), or empty for none")

if(TENON_SANITIZE STREQUAL address)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
elseif(TENON_SANITIZE STREQUAL thread)
  set(sanitizers -fsanitize=thread)
elseif(TENON_SANITIZE)
  message(FATAL_ERROR "TENON_SANITIZE is '${TENON_SANITIZE}', expected address, thread or nothing")
else()
  return()
endif()
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  message(FATAL_ERROR "TENON_SANITIZE needs GCC, and the compiler is ${CMAKE_CXX_COMPILER_ID}")
endif()

add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${sanitizers};-fno-omit-frame-pointer;-g1>")
add_link_options("$<$<LINK_LANGUAGE:CXX>:${sanitizers}>")
