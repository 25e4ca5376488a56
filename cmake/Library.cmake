# Links the layers' objects twice. libisobit.so exports what include/isobit/ declares, and is what
# users get. libisobit_internal.so exports all of isobit, for the tests and the benchmarks.

function(link_layers name exports)
  get_property(layers GLOBAL PROPERTY ISOBIT_LAYERS)
  add_library(${name} SHARED ${ARGN})
  target_link_libraries(${name} PRIVATE
                        ${layers} isobit_llvm isobit_system Threads::Threads ${CMAKE_DL_LIBS})
  target_include_directories(${name} PUBLIC
    "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>" "$<INSTALL_INTERFACE:include>")
  target_compile_features(${name} INTERFACE cxx_std_20)
  # The list also names inline functions, which have no symbol.
  target_link_options(${name} PRIVATE
    "LINKER:--gc-sections,-Bsymbolic,--undefined-version,--version-script=${exports}")
  set_target_properties(${name} PROPERTIES LINK_DEPENDS "${exports}")
endfunction()

find_program(ISOBIT_CLANGXX clang++-22 REQUIRED)
file(GLOB public_headers CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/include/isobit/*.h")
set(script "${CMAKE_CURRENT_LIST_DIR}/PublicExports.cmake")
set(public_exports "${PROJECT_BINARY_DIR}/public_exports.map")
add_custom_command(
  OUTPUT "${public_exports}" DEPENDS ${public_headers} "${script}" VERBATIM
  COMMAND "${CMAKE_COMMAND}" "-DCLANG=${ISOBIT_CLANGXX}" "-DINCLUDE=${PROJECT_SOURCE_DIR}/include"
          "-DOUTPUT=${public_exports}" -P "${script}")

link_layers(isobit "${public_exports}" "${public_exports}")
add_library(isobit::isobit ALIAS isobit)
# The SONAME's number is the C ABI's, which releases only add to.
set_target_properties(isobit PROPERTIES SOVERSION 0)
# auditwheel judges only the symbols that have a version, and one that no library defines has none.
if(NOT ISOBIT_SANITIZE)
  target_link_options(isobit PRIVATE LINKER:--no-undefined)
endif()

link_layers(isobit_internal "${CMAKE_CURRENT_LIST_DIR}/internal_exports.map" EXCLUDE_FROM_ALL)
