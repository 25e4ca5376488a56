# `cmake --install` lays out a tree that can be moved: the command, the library, its headers, and a
# package for find_package(isobit).

include(CMakePackageConfigHelpers)

file(RELATIVE_PATH bin_to_lib "${CMAKE_INSTALL_FULL_BINDIR}" "${CMAKE_INSTALL_FULL_LIBDIR}")
set_target_properties(isobit_cli PROPERTIES INSTALL_RPATH "$ORIGIN/${bin_to_lib}")
install(TARGETS isobit_cli COMPONENT runtime)
install(TARGETS isobit EXPORT isobit LIBRARY COMPONENT runtime NAMELINK_SKIP)
# A wheel can't hold a link, and would hold the library twice.
if(NOT SKBUILD)
  install(TARGETS isobit LIBRARY COMPONENT development NAMELINK_ONLY)
endif()

set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/isobit")
set(version_file "${PROJECT_BINARY_DIR}/isobit-config-version.cmake")
write_basic_package_version_file("${version_file}" COMPATIBILITY SameMajorVersion)
install(DIRECTORY include/isobit DESTINATION include COMPONENT development)
install(EXPORT isobit FILE isobit-config.cmake NAMESPACE isobit:: DESTINATION "${package_folder}"
        COMPONENT development)
install(FILES "${version_file}" DESTINATION "${package_folder}" COMPONENT development)
