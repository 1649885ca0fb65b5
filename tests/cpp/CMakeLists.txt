# What the Python suite cannot reach: the C++ API itself, the core's pure functions, and the wave model.
find_package(GTest REQUIRED)
include(GoogleTest)

set(core ${PROJECT_SOURCE_DIR}/src/core)
add_executable(tenon_tests api_test.cpp counter_pool_test.cpp head_start_test.cpp plan_test.cpp
  targets_test.cpp views_test.cpp wave_model_test.cpp
  ${core}/argument.cpp ${core}/overlap.cpp ${core}/planner.cpp
  ../wave_model/hopper_hardware.cpp)
target_include_directories(tenon_tests PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tests)
target_compile_definitions(tenon_tests PRIVATE TENON_MODEL_PATH="$<TARGET_FILE:tenon_model_cuda>"
  TENON_AMD_MODEL_PATH="$<TARGET_FILE:tenon_model_gfx942>")
target_link_libraries(tenon_tests PRIVATE tenon tenon_wave_model GTest::gtest_main ${CMAKE_DL_LIBS})
gtest_discover_tests(tenon_tests DISCOVERY_MODE PRE_TEST)

# This needs only the library, so tools/sanitize can build it without a wave model.
add_executable(tenon_size_tests sizes_test.cpp)
target_include_directories(tenon_size_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(tenon_size_tests PRIVATE TENON_MODEL_PATH="$<TARGET_FILE:tenon_model_cuda>")
target_link_libraries(tenon_size_tests PRIVATE tenon GTest::gtest_main)
gtest_discover_tests(tenon_size_tests DISCOVERY_MODE PRE_TEST)

# The example is built as a user builds it, against the installed package alone.
set(prefix ${CMAKE_CURRENT_BINARY_DIR}/installed)
set(example ${CMAKE_CURRENT_BINARY_DIR}/decode_step)
add_test(NAME Package.Clears COMMAND ${CMAKE_COMMAND} -E rm -rf ${prefix} ${example})
add_test(NAME Package.Installs COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --prefix ${prefix})
add_test(NAME Package.RunsTheExample
  COMMAND ${CMAKE_CTEST_COMMAND} --build-and-test ${PROJECT_SOURCE_DIR}/examples/decode_step ${example}
          --build-generator ${CMAKE_GENERATOR} --build-options -DCMAKE_PREFIX_PATH=${prefix}
          --test-command decode_step)
set_tests_properties(Package.Clears PROPERTIES FIXTURES_SETUP cleared)
set_tests_properties(Package.Installs PROPERTIES FIXTURES_REQUIRED cleared FIXTURES_SETUP installed)
set_tests_properties(Package.RunsTheExample PROPERTIES FIXTURES_REQUIRED installed)
