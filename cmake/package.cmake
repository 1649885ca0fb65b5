# What `find_package(Tenon)` needs: the headers, and the target Tenon::tenon. The back ends are modules that
# libtenon.so loads from its own directory, so a user links none of them.
include(CMakePackageConfigHelpers)

install(DIRECTORY include/tenon DESTINATION include)
install(EXPORT Tenon NAMESPACE Tenon:: FILE TenonConfig.cmake DESTINATION lib/cmake/Tenon)
write_basic_package_version_file(${PROJECT_BINARY_DIR}/TenonConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/TenonConfigVersion.cmake DESTINATION lib/cmake/Tenon)
