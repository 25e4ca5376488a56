# The extension module. It targets the stable ABI, so one build serves Python 3.10 and later.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind 3.1 CONFIG REQUIRED)

# Distributions ship a DLPack that predates the versioned tensor and the exchange table. Its makers
# publish the current header in apache-tvm-ffi. Asking Python where that is imports nothing.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import sys; print(*sys.path, sep=';', end='')"
  OUTPUT_VARIABLE import_path COMMAND_ERROR_IS_FATAL ANY)
find_path(ISOBIT_DLPACK_INCLUDE dlpack.h REQUIRED NO_DEFAULT_PATH PATHS ${import_path}
          PATH_SUFFIXES tvm_ffi/include/dlpack)

# build/python is an importable copy of the package, whose Python files are links to the sources.
set(package "${CMAKE_CURRENT_BINARY_DIR}/isobit")
file(GLOB entries CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}/isobit" isobit/[a-z]*
     isobit/_*.py isobit/_*.pyi)
file(MAKE_DIRECTORY "${package}/bin")
foreach(entry IN LISTS entries)
  file(CREATE_LINK "${CMAKE_CURRENT_SOURCE_DIR}/isobit/${entry}" "${package}/${entry}" SYMBOLIC)
endforeach()
file(CREATE_LINK "${CMAKE_CURRENT_SOURCE_DIR}/isobit_plugins" "${package}_plugins" SYMBOLIC)
file(CREATE_LINK "${PROJECT_BINARY_DIR}/isobit" "${package}/bin/isobit" SYMBOLIC)

file(GLOB sources CONFIGURE_DEPENDS extension/*.cpp)
nanobind_add_module(isobit_python BACKEND_MODULE nanobind_backend BACKEND_PYPI nanobind_backend
                    NB_DOMAIN isobit NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
isobit_unite(isobit_python ${sources})
target_include_directories(isobit_python SYSTEM PRIVATE "${ISOBIT_DLPACK_INCLUDE}")
target_link_libraries(isobit_python PRIVATE isobit isobit_support_headers isobit_system)
target_link_options(isobit_python PRIVATE
                    "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/extension/exports.map")
set_target_properties(isobit_python PROPERTIES
  OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY "${package}"
  INSTALL_RPATH "$ORIGIN/${CMAKE_INSTALL_LIBDIR}")

# A wheel's package folder is the install prefix.
if(SKBUILD)
  install(TARGETS isobit_python LIBRARY DESTINATION .)
endif()
