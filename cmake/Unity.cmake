# Most of a file's compile time goes to parsing the standard headers and instantiating templates that
# its neighbours instantiate too. ISOBIT_UNITY compiles each folder as one file, which takes well
# under half the time. The private names of a folder's files must therefore differ.

option(ISOBIT_UNITY "Compile each folder as one file: quicker at first, slower after an edit" OFF)

# These folders read files, arrange the work of others, or prepare a kernel for LLVM and NVRTC, which
# take far longer. They are not on the path of a repeated call or of the reference, so optimising
# them fully would only take time.
set(isobit_cold_folders cache codegen/dot codegen/map codegen/plan codegen/toolchains dashboard
                        models tuner tuner/cases tuner/search tuner/sweeps)

# isobit_unite(TARGET SOURCE...) groups the sources by folder. CMake leaves out any source that has
# compile options of its own, or SKIP_UNITY_BUILD_INCLUSION.
function(isobit_unite target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${ISOBIT_UNITY} UNITY_BUILD_MODE GROUP)
  foreach(source IN LISTS ARGN)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(RELATIVE_PATH folder BASE_DIRECTORY "${PROJECT_SOURCE_DIR}")
    string(MAKE_C_IDENTIFIER "${folder}" group)
    set_source_files_properties("${source}" PROPERTIES UNITY_GROUP ${group})
    set(united "${CMAKE_CURRENT_BINARY_DIR}/CMakeFiles/${target}.dir/Unity/unity_${group}_cxx.cxx")
    if(folder IN_LIST isobit_cold_folders)
      set_source_files_properties("${united}" PROPERTIES COMPILE_OPTIONS -O1)
    elseif(folder STREQUAL cli)
      set_source_files_properties("${united}" PROPERTIES COMPILE_OPTIONS -O0)
    endif()
  endforeach()
endfunction()
